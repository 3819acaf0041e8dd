// Formulas over the vocabulary. A group takes a row of logits, or a part of one when rows are few.
//
// These kernels move gigabytes with a dozen instructions to spend on each logit, so unlike the
// others they are templates on the storage type.
#include "cuda/group.cuh"
#include "cuda/logits.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

// The formula, how its inputs are stored, and whether any has a soft cap. With no storage types,
// every column is a loose one, capped or not: that serves float64, and the unusual mixtures.
template <class F, class T, class First = void, class Second = First, bool kCap = false>
struct Variant {
  using Formula = F;
  using Compute = T;
  using FirstStorage = First;
  using SecondStorage = Second;
  static constexpr bool kChunked = !std::is_void_v<First>;
  static constexpr bool kCapped = kCap;

  static __device__ __forceinline__ bool caps(const VocabularyArgs& args, int input) {
    return kChunked && (!kCapped || F::kInputs == 1) ? kCapped : args.cap_of(input) != 0;
  }
};

// Reads a piece of a row, and caps it: in chunks where it can, and a column at a time elsewhere.
template <class Kind>
class Walker {
 public:
  using F = typename Kind::Formula;
  using T = typename Kind::Compute;

  __device__ __forceinline__ Walker(const VocabularyArgs& args, const Group& group, int64_t row,
                                    Span columns)
      : args_(args), group_(group), columns_(columns), chunked_{columns.end, columns.end} {
    RLHF_UNROLL
    for (int k = 0; k < F::kInputs; ++k) rows_[k] = args.logits[k].row(row);
  }

  // Calls body(x, column, stride, count) with x[input][kBatch][kWidth], of which the first `count`
  // chunks, `stride` columns apart, are real, and the rest -infinity. They are aligned in the first
  // input if kOwnAnchor, and otherwise in `anchor`.
  template <bool kOwnAnchor, int kBatch, class Body>
  __device__ __forceinline__ void for_each_batch(const void* anchor, Body body) {
    using First = typename Kind::FirstStorage;
    using Second = typename Kind::SecondStorage;
    constexpr int kWidth = First::kPerWord + Second::kPerWord > 2 ? 8 : 4;
    chunked_ = chunked<First, kWidth>(kOwnAnchor ? rows_[0].data : anchor, columns_);
    const int stride = group_.size * kWidth;
    int64_t column = chunked_.begin + group_.lane * kWidth;
    Chunks<First, kBatch, kWidth, kOwnAnchor> first(rows_[0].data, column, stride);
    Chunks<Second, kBatch, kWidth, false> second(rows_[F::kInputs - 1].data, column, stride);
    const auto fetch = [&](int count, bool prefetching) {
      first.fetch(count, prefetching);
      if constexpr (F::kInputs == 2) second.fetch(count, prefetching);
    };
    for (; column < chunked_.end; column += kBatch * stride) {
      const int64_t left = chunked_.end - column;
      int count = kBatch;
      // Apart, so that a whole batch's loads have no conditions.
      if (left > (kBatch - 1) * stride) {
        fetch(kBatch, kBatchesAhead > 0 && left > ((kBatchesAhead + 1) * kBatch - 1) * stride);
      } else {
        fetch(count = (static_cast<int>(left) + stride - 1) / stride, false);
      }
      float x[F::kInputs][kBatch][kWidth];
      first.decode(x[0]);
      if constexpr (F::kInputs == 2) second.decode(x[1]);
      RLHF_UNROLL
      for (int k = 0; k < F::kInputs; ++k) {
        if (!Kind::caps(args_, k)) continue;
        RLHF_UNROLL
        for (int i = 0; i < kBatch * kWidth; ++i) {
          float& one = x[k][i / kWidth][i % kWidth];
          one = capped(one, static_cast<float>(args_.cap_of(k)));
        }
      }
      body(x, column, stride, count);
    }
  }

  // Calls body(x, column) with x[input], for the columns that for_each_batch left.
  template <class Body>
  __device__ __forceinline__ void for_each_loose(Body body) const {
    for (int64_t i = columns_.begin + group_.lane; i < columns_.end - chunked_.size();
         i += group_.size) {
      const int64_t column = i < chunked_.begin ? i : i + chunked_.size();
      T x[F::kInputs];
      RLHF_UNROLL
      for (int k = 0; k < F::kInputs; ++k) {
        x[k] = static_cast<T>(rows_[k].real(column));
        if (Kind::caps(args_, k)) x[k] = capped(x[k], static_cast<T>(args_.cap_of(k)));
      }
      body(x, column);
    }
  }

 private:
  const VocabularyArgs& args_;
  const Group& group_;
  const Span columns_;
  Span chunked_;
  Operand rows_[F::kInputs];
};

template <int kInputs, int kBatch, int kWidth>
__device__ __forceinline__ void pick(const float (&x)[kInputs][kBatch][kWidth], int j, int i,
                                     float (&one)[kInputs]) {
  RLHF_UNROLL
  for (int k = 0; k < kInputs; ++k) one[k] = x[k][j][i];
}

// The maximum of each input, and a lane that holds the first input's.
template <class T, int kCount>
struct Largest {
  T at[kCount];
  int lane;

  __device__ __forceinline__ Largest merge(const Largest& other) const {
    Largest both;
    both.lane = other.at[0] > at[0] ? other.lane : lane;
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) both.at[i] = at_least(at[i], other.at[i]);
    return both;
  }
};

template <int kCount>
struct Added {
  double at[kCount];

  __device__ __forceinline__ Added merge(Added other) const {
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) other.at[i] += at[i];
    return other;
  }
};

// Agreeing on the maxima first takes an exponential or two a thread; merging pairwise takes dozens.
template <class F, class T, class Constants>
__device__ __forceinline__ Partial<F, double> combine(const Group& group, Partial<F, T> own,
                                                      const Constants& constants) {
  Largest<T, F::kInputs> mine;
  memcpy(mine.at, own.max, sizeof(own.max));
  mine.lane = group.lane;
  const Largest<T, F::kInputs> largest = group.reduce(mine);
  own.raise(largest.at, constants);
  if (F::kHoldsLargest && largest.lane != group.lane) own.add(mine.at, constants);
  Added<F::kSums> sums;
  RLHF_UNROLL
  for (int i = 0; i < F::kSums; ++i) sums.at[i] = own.sums[i];
  sums = group.reduce(sums);
  Partial<F, double> all;
  RLHF_UNROLL
  for (int k = 0; k < F::kInputs; ++k) all.max[k] = own.max[k];
  RLHF_UNROLL
  for (int i = 0; i < F::kSums; ++i) all.sums[i] = sums.at[i];
  return all;
}

// Sums each piece of a row. It leaves the sums in `parts`, or with none finishes the row itself.
template <class Kind, class F = typename Kind::Formula, class T = typename Kind::Compute>
__global__ void RLHF_ROW_BOUNDS(T, resident::kLogits<F>) vocabulary_kernel(
    const __grid_constant__ VocabularyArgs args, int lanes, Partial<F, double>* parts) {
  const Group group(lanes);
  const Piece piece = group.piece(args.rows, blockIdx.x);
  const bool reads = piece.live && args.kept(piece.row);
  Walker<Kind> walker(args, group, piece.row, reads ? args.columns(piece.row, piece.span) : Span{});
  const auto constants = F::template constants<T>(args, piece.row);
  auto own = Partial<F, T>::empty();

  if constexpr (Kind::kChunked) {
    constexpr int kBatch = kChunksAtOnce<F, Kind::kCapped>;
    walker.template for_each_batch<true, kBatch>(nullptr, [&](auto& x, int64_t, int, int) {
      constexpr int kWidth = sizeof(x[0][0]) / sizeof(float);
      float columns[kBatch * kWidth][F::kInputs];
      Partial<F, T> batch = own;
      RLHF_UNROLL
      for (int i = 0; i < kBatch * kWidth; ++i) {
        pick(x, i / kWidth, i % kWidth, columns[i]);
        batch.challenge(batch.max, columns[i]);
      }
      own.raise(batch.max, constants);
      // The batch is summed apart, or equal terms would round the same way all along the row.
      RLHF_UNROLL
      for (T& sum : batch.sums) sum = 0;
      RLHF_UNROLL
      for (const auto& column : columns) batch.add(column, constants);
      RLHF_UNROLL
      for (int i = 0; i < F::kSums; ++i) own.sums[i] += batch.sums[i];
    });
  }
  walker.for_each_loose([&](const T(&x)[F::kInputs], int64_t) { own.take(x, constants); });

  const Partial<F, double> all = combine(group, own, constants);
  if (!piece.live || group.lane != 0) return;
  if (parts) {
    parts[piece.row * gridDim.y + blockIdx.y] = all;
  } else if (reads) {
    F::template finish<T, true>(args, piece.row, all, Solo{});
  } else {
    F::finish_masked(args, piece.row, Solo{});
  }
}

// A warp merges a row's `count` parts, and shares out the ids that it names.
template <class F, class T>
__global__ void RLHF_FINISH_BOUNDS finish_rows_kernel(const __grid_constant__ VocabularyArgs args,
                                                      const Partial<F, double>* parts, int count) {
  const Group warp(kWarp);
  const Piece piece = warp.piece(args.rows, blockIdx.x);
  if (!piece.live) return;
  if (!args.kept(piece.row)) return F::finish_masked(args, piece.row, warp);
  const auto constants = F::template constants<double>(args, piece.row);
  auto own = Partial<F, double>::empty();
  for (int part = warp.lane; part < count; part += kWarp) {
    const Partial<F, double>& other = parts[piece.row * count + part];
    part < kWarp ? void(own = other) : own.absorb(other, constants);
  }
  const Partial<F, double> all = combine(warp, own, constants);
  if (!F::is_simple(args)) {
    F::template finish<T, false>(args, piece.row, all, warp);
  } else if (warp.lane == 0) {
    F::template finish<T, true>(args, piece.row, all, Solo{});
  }
}

// A thread writes only columns that it has read, so the gradient may overwrite the logits.
template <class Kind, class F = typename Kind::Formula, class T = typename Kind::Compute>
__device__ __forceinline__ void differentiate(const VocabularyArgs& args, const Group& group,
                                              const Piece& piece,
                                              const typename F::Upstream& upstream) {
  Walker<Kind> walker(args, group, piece.row, args.columns(piece.row, piece.span));
  const int64_t start = piece.row * args.rows.length;
  const typename F::template Gradient<T> gradient(args, piece.row, upstream);
  const auto gradient_of = [&](const T(&x)[F::kInputs]) {
    const T before_cap = gradient(x);
    return Kind::caps(args, 0) ? before_cap * cap_derivative(x[0]) : before_cap;
  };

  if constexpr (Kind::kChunked) {
    constexpr int kBatch = kChunksAtOnce<F, Kind::kCapped>;
    void* row = args.gradient.as<char>() + start * size_of(args.gradient.dtype);
    walker.template for_each_batch<false, kBatch>(
        row, [&](auto& x, int64_t column, int stride, int count) {
          constexpr int kWidth = sizeof(x[0][0]) / sizeof(float);
          RLHF_UNROLL
          for (int j = 0; j < kBatch; ++j) {
            if (j >= count) break;
            float one[F::kInputs], result[kWidth];
            RLHF_UNROLL
            for (int i = 0; i < kWidth; ++i) {
              pick(x, j, i, one);
              result[i] = gradient_of(one);
            }
            store_chunk<typename Kind::FirstStorage>(row, column + j * stride, result);
          }
        });
  }
  walker.for_each_loose([&](const T(&x)[F::kInputs], int64_t column) {
    args.gradient.set(start + column, gradient_of(x));
  });
}

template <class Kind, class F = typename Kind::Formula, class T = typename Kind::Compute>
__global__ void RLHF_ROW_BOUNDS(T, resident::kLogits<F>) vocabulary_backward_kernel(
    const __grid_constant__ VocabularyArgs args, int lanes) {
  const Group group(lanes);
  const Piece piece = group.piece(args.rows, blockIdx.x);
  const typename F::Upstream upstream(args, piece.row);
  const bool kept = piece.live && args.kept(piece.row);
  if (kept && upstream.reaches_all) {
    differentiate<Kind>(args, group, piece, upstream);
  } else {
    group.for_each_pack(piece,
                        [&](const Pack& pack) { store_narrowed<T>(args.gradient, pack, {}); });
  }
  __syncthreads();  // A named id's gradient replaces one that another thread has just written.
  if (kept && upstream.any) {
    F::correct_named(args, piece.row, args.columns(piece.row, piece.span), group);
  }
}

// Calls `body` with the Variant of F for these inputs.
template <class F, class Body>
void with_variant(const VocabularyArgs& args, Body body) {
  const Dtype first = args.logits[0].first.dtype, second = args.logits[F::kInputs - 1].first.dtype;
  const bool caps = args.cap_of(0) != 0 || args.cap_of(F::kInputs - 1) != 0;
  const auto stored_as = [&](auto storage) {
    using S = decltype(storage);
    caps ? body(Variant<F, float, S, S, true>{}) : body(Variant<F, float, S>{});
  };
  if (args.compute == Dtype::kFloat64) return body(Variant<F, double>{});
  if constexpr (F::kInputs == 2) {
    if (first != second) {
      if (first == Dtype::kFloat16 || second == Dtype::kFloat16 || caps) {
        return body(Variant<F, float>{});
      }
      if (first == Dtype::kFloat32) return body(Variant<F, float, Float32, BFloat16>{});
      return body(Variant<F, float, BFloat16, Float32>{});
    }
  }
  if (second == Dtype::kFloat32) return stored_as(Float32{});
  second == Dtype::kBFloat16 ? stored_as(BFloat16{}) : stored_as(Float16{});
}

template <bool kBackward, class Body>
void dispatch(const VocabularyArgs& args, Body body) {
  with_formula<kBackward>(args.formula, [&](auto f) { with_variant<decltype(f)>(args, body); });
}

template <class F>
Plan plan_logits(const Rows& rows, const Context& context) {
  return plan_rows(rows, wave(context, resident::kLogits<F>));
}

}  // namespace

void vocabulary(const VocabularyArgs& args, Context& context) {
  dispatch<false>(args, [&](auto kind) {
    using Kind = decltype(kind);
    using F = typename Kind::Formula;
    using Sums = Partial<F, double>;
    const Plan plan = plan_logits<F>(args.rows, context);
    const int count = args.reads_rows ? plan.parts : 0;
    const bool at_once = count == 1 && F::is_simple(args);
    Sums* parts = count && !at_once ? context.scratch<Sums>(args.rows.count * count) : nullptr;
    if (count) launch(vocabulary_kernel<Kind>, plan, context, args, plan.lanes, parts);
    if (at_once) return;
    const auto finish = finish_rows_kernel<F, typename Kind::Compute>;
    launch(finish, plan_warps(args.rows.count), context, args, parts, count);
  });
}

void vocabulary_backward(const VocabularyArgs& args, Context& context) {
  dispatch<true>(args, [&](auto kind) {
    const Plan plan = plan_logits<typename decltype(kind)::Formula>(args.rows, context);
    launch(vocabulary_backward_kernel<decltype(kind)>, plan, context, args, plan.lanes);
  });
}

}  // namespace rlhf::cuda
