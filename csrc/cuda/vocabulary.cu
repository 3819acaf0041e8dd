// token_logprobs and exact_kl. A group takes a row of logits, or a part of one when rows are few.
//
// These kernels move gigabytes with a dozen instructions to spend on each logit, so unlike the
// others they are templates on the storage type.
#include "cuda/group.cuh"
#include "cuda/logits.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

// The formula, and how its inputs are stored. With no storage types, every column is a loose one:
// that serves float64, and the unusual mixtures.
template <class F, class T, class First = void, class Second = First>
struct Variant {
  using Formula = F;
  using Compute = T;
  using FirstStorage = First;
  using SecondStorage = Second;
  static constexpr bool kChunked = !std::is_void_v<First>;
};

// Reads a piece of a row: in chunks where it can, and a column at a time elsewhere.
template <class Kind>
class Walker {
 public:
  using F = typename Kind::Formula;
  using T = typename Kind::Compute;

  __device__ __forceinline__ Walker(const VocabularyArgs& args, const Group& group, int64_t row,
                                    Span columns)
      : group_(group), columns_(columns), chunked_{columns.end, columns.end} {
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
      for (int k = 0; k < F::kInputs; ++k) x[k] = static_cast<T>(rows_[k].real(column));
      body(x, column);
    }
  }

 private:
  const Group& group_;
  const Span columns_;
  Span chunked_;
  Operand rows_[F::kInputs];
};

// Sets the entry at `index`, if it has one, without an index known only at run time.
template <int kWidth>
__device__ __forceinline__ void replace(float (&x)[kWidth], int64_t index, float value) {
  if (static_cast<uint64_t>(index) >= kWidth) return;
  RLHF_UNROLL
  for (int i = 0; i < kWidth; ++i) x[i] = i == static_cast<int>(index) ? value : x[i];
}

template <int kInputs, int kBatch, int kWidth>
__device__ __forceinline__ void pick(const float (&x)[kInputs][kBatch][kWidth], int j, int i,
                                     float (&one)[kInputs]) {
  RLHF_UNROLL
  for (int k = 0; k < kInputs; ++k) one[k] = x[k][j][i];
}

template <class T, int kCount, bool kLargest>
struct Each {
  T at[kCount];

  __device__ __forceinline__ Each merge(Each other) const {
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      other.at[i] = kLargest ? at_least(at[i], other.at[i]) : at[i] + other.at[i];
    }
    return other;
  }
};

// Agreeing on the maxima first takes one exponential a thread; merging pairwise would take a dozen.
template <class F, class T>
__device__ __forceinline__ Partial<F, double> combine(const Group& group, Partial<F, T> own,
                                                      T scale) {
  own.raise(group.reduce(bit_cast<Each<T, F::kInputs, true>>(own.max)).at, scale);
  Each<double, F::kSums, false> sums;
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

template <class F>
__device__ __forceinline__ void finish(const VocabularyArgs& args, int64_t row,
                                       const Partial<F, double>& all) {
  args.kept(row) ? F::finish(args, row, all) : args.finish_masked(row);
}

// Finishes whole rows itself, and leaves the parts of split ones in `parts`.
template <class Kind, class F = typename Kind::Formula, class T = typename Kind::Compute>
__global__ void RLHF_ROW_BOUNDS(T, resident::kLogits<F>) vocabulary_kernel(
    const __grid_constant__ VocabularyArgs args, int lanes, Partial<F, double>* parts) {
  const Group group(lanes);
  const Piece piece = group.piece(args.rows, blockIdx.x);
  const bool reads = piece.live && args.kept(piece.row);
  Walker<Kind> walker(args, group, piece.row, reads ? args.columns(piece.row, piece.span) : Span{});
  const int64_t token = F::kHasToken ? args.token(piece.row) : args.kNoToken;
  const T scale = static_cast<T>(args.scale);
  auto own = Partial<F, T>::empty();

  if constexpr (Kind::kChunked) {
    constexpr int kBatch = kChunksAtOnce<F>;
    walker.template for_each_batch<true, kBatch>(
        nullptr, [&](auto& x, int64_t column, int stride, int) {
          constexpr int kWidth = sizeof(x[0][0]) / sizeof(float);
          if (F::kHasToken && static_cast<uint64_t>(token - column) < kBatch * unsigned(stride)) {
            RLHF_UNROLL
            for (int j = 0; j < kBatch; ++j) {
              replace(x[0][j], token - column - j * stride, -INFINITY);
            }
          }
          float seen[F::kInputs], one[F::kInputs];
          pick(x, 0, 0, seen);
          RLHF_UNROLL
          for (int i = 1; i < kBatch * kWidth; ++i) {
            pick(x, i / kWidth, i % kWidth, one);
            RLHF_UNROLL
            for (int k = 0; k < F::kInputs; ++k) seen[k] = fmaxf(seen[k], one[k]);
          }
          // The batch is summed apart, or equal terms would round the same way all along the row.
          own.raise(seen, scale);
          Partial<F, T> batch = own;
          RLHF_UNROLL
          for (T& sum : batch.sums) sum = 0;
          RLHF_UNROLL
          for (int i = 0; i < kBatch * kWidth; ++i) {
            pick(x, i / kWidth, i % kWidth, one);
            batch.add(one, scale);
          }
          RLHF_UNROLL
          for (int i = 0; i < F::kSums; ++i) own.sums[i] += batch.sums[i];
        });
  }
  walker.for_each_loose([&](const T(&x)[F::kInputs], int64_t column) {
    if (column == token) return;
    own.raise(x, scale);
    own.add(x, scale);
  });

  const Partial<F, double> all = combine(group, own, scale);
  if (!piece.live || group.lane != 0) return;
  if (parts) {
    parts[piece.row * gridDim.y + blockIdx.y] = all;
  } else {
    finish(args, piece.row, all);
  }
}

template <class F>
__global__ void RLHF_FINISH_BOUNDS finish_rows_kernel(const __grid_constant__ VocabularyArgs args,
                                                      const Partial<F, double>* parts, int count) {
  const Group warp(kWarp);
  const Piece piece = warp.piece(args.rows, blockIdx.x);
  auto own = Partial<F, double>::empty();
  for (int part = warp.lane; part < count; part += kWarp) {
    own.absorb(parts[piece.row * count + part], args.scale);
  }
  const Partial<F, double> all = combine(warp, own, args.scale);
  if (piece.live && warp.lane == 0) finish(args, piece.row, all);
}

// A thread writes only columns that it has read, so the gradient may overwrite the logits.
template <class Kind, class F = typename Kind::Formula, class T = typename Kind::Compute>
__global__ void RLHF_ROW_BOUNDS(T, resident::kLogits<F>) vocabulary_backward_kernel(
    const __grid_constant__ VocabularyArgs args, int lanes) {
  const Group group(lanes);
  const Piece piece = group.piece(args.rows, blockIdx.x);
  if (!piece.live) return;
  if (!args.kept(piece.row)) {
    group.for_each_pack(piece,
                        [&](const Pack& pack) { store_narrowed<T>(args.gradient, pack, {}); });
    return;
  }
  Walker<Kind> walker(args, group, piece.row, args.columns(piece.row, piece.span));
  const int64_t start = piece.row * args.rows.length;
  const int64_t token = args.token(piece.row);
  const typename F::template Gradient<T> gradient(args, piece.row);

  if constexpr (Kind::kChunked) {
    constexpr int kBatch = kChunksAtOnce<F>;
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
              result[i] = gradient(one);
            }
            if constexpr (F::kHasToken)
              replace(result, token - column - j * stride, gradient.at_token);
            store_chunk<typename Kind::FirstStorage>(row, column + j * stride, result);
          }
        });
  }
  walker.for_each_loose([&](const T(&x)[F::kInputs], int64_t column) {
    T result = gradient(x);
    if constexpr (F::kHasToken) result = column == token ? gradient.at_token : result;
    args.gradient.set(start + column, result);
  });
}

// Calls `body` with the Variant for these inputs.
template <class Body>
void dispatch(const VocabularyArgs& args, Body body) {
  const Dtype first = args.logits[0].first.dtype;
  const Dtype second = args.tokens ? first : args.logits[1].first.dtype;
  const auto either = [&](auto zero, auto* storage) {
    using T = decltype(zero);
    using Storage = std::remove_pointer_t<decltype(storage)>;
    args.tokens ? body(Variant<TokenLogprobs, T, Storage>{}) : body(Variant<ExactKl, T, Storage>{});
  };
  if (args.compute == Dtype::kFloat64) return either(0.0, static_cast<void*>(nullptr));
  if (first == second) {
    if (first == Dtype::kFloat32) return either(0.0f, static_cast<Float32*>(nullptr));
    if (first == Dtype::kBFloat16) return either(0.0f, static_cast<BFloat16*>(nullptr));
    return either(0.0f, static_cast<Float16*>(nullptr));
  }
  if (first == Dtype::kFloat16 || second == Dtype::kFloat16) return body(Variant<ExactKl, float>{});
  if (first == Dtype::kFloat32) return body(Variant<ExactKl, float, Float32, BFloat16>{});
  body(Variant<ExactKl, float, BFloat16, Float32>{});
}

template <class F>
Plan plan_logits(const Rows& rows, const Context& context) {
  return plan_rows(rows, wave(context, resident::kLogits<F>));
}

}  // namespace

void vocabulary(const VocabularyArgs& args, Context& context) {
  dispatch(args, [&](auto kind) {
    using F = typename decltype(kind)::Formula;
    const Plan plan = plan_logits<F>(args.rows, context);
    using Sums = Partial<F, double>;
    Sums* parts = plan.parts > 1 ? context.scratch<Sums>(args.rows.count * plan.parts) : nullptr;
    launch(vocabulary_kernel<decltype(kind)>, plan, context, args, plan.lanes, parts);
    if (parts)
      launch(finish_rows_kernel<F>, plan_warps(args.rows.count), context, args, parts, plan.parts);
  });
}

void vocabulary_backward(const VocabularyArgs& args, Context& context) {
  dispatch(args, [&](auto kind) {
    const Plan plan = plan_logits<typename decltype(kind)::Formula>(args.rows, context);
    launch(vocabulary_backward_kernel<decltype(kind)>, plan, context, args, plan.lanes);
  });
}

}  // namespace rlhf::cuda
