// One launch measures and whitens a sequence that one group or thread can take. A split one takes
// two: the first leaves each part's moments, and every part of the second merges them itself.
#include "cuda/group.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

template <class T>
using WhiteningOf = std::conditional_t<sizeof(T) == 8, Whitening<>, FloatWhitening>;

// The entries of a Pack or a Stretch.
template <class T, int kCount>
struct Entries {
  T x[kCount];
  unsigned keep;

  template <class Where>
  __device__ __forceinline__ Entries(const WhitenArgs& args, const Where& where, unsigned inside) {
    Fetched<T, kCount> fetched(args.x, where);
    keep = Fetched<Flag, kCount>(args.mask, where).kept(args.mask, inside);
    fetched.decode(args.x, x);
  }

  __device__ __forceinline__ bool kept(int i) const { return keep >> i & 1; }
};

// One thread's ShiftedSums, with the counting and selecting kept out of float64.
template <class T>
class Tally {
 public:
  template <int kCount>
  __device__ __forceinline__ void add(const Entries<T, kCount>& entries) {
    if (entries.keep == 0) return;
    if (count_ == 0) {
      RLHF_UNROLL
      for (int i = 0; i < kCount; ++i) shift_ = entries.kept(i) ? entries.x[i] : shift_;
      sums_.shift = shift_;
    }
    count_ += __popc(entries.keep);
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      sums_.include((entries.kept(i) ? entries.x[i] : shift_) - sums_.shift);
    }
  }

  __device__ __forceinline__ ShiftedSums<> sums() const {
    return {static_cast<double>(count_), sums_.shift, sums_.sum, sums_.squares};
  }

 private:
  int64_t count_ = 0;
  T shift_ = 0;
  ShiftedSums<> sums_;
};

// With `measured`, writes the parts' moments there and stops. With `known`, takes the row's
// moments from `known_count` of those.
template <class T>
__global__ void RLHF_ROW_BOUNDS(T, resident::kWhiten) whiten_rows_kernel(
    const __grid_constant__ WhitenArgs args, int lanes, Moments* measured, const Moments* known,
    int64_t known_count) {
  const Group group(lanes);
  const Piece piece = group.piece(args.rows, blockIdx.x);
  const auto whitening_of = [&](const Moments& all) { return WhiteningOf<T>(args.whitening(all)); };
  WhiteningOf<T> whitening;
  if (known) {
    whitening = group.reduce_stored(known + piece.row * known_count, known_count, whitening_of);
  } else {
    Tally<T> tally;
    group.for_each_pack(
        piece, [&](const Pack& pack) { tally.add(Entries<T, kPack>(args, pack, pack.inside)); });
    const ShiftedSums<> sums = group.reduce(tally.sums());
    if (measured) {
      if (piece.live && group.lane == 0) {
        measured[piece.row * gridDim.y + blockIdx.y] = sums.moments();
      }
      return;
    }
    whitening = whitening_of(sums.moments());
  }
  group.for_each_pack(piece, [&](const Pack& pack) {
    const Entries<T, kPack> entries(args, pack, pack.inside);
    Vector<T, kPack> whitened;
    RLHF_UNROLL
    for (int i = 0; i < kPack; ++i) whitened.at[i] = whitening(entries.x[i], entries.kept(i));
    store(args.whitened.as<T>(), pack, whitened);
  });
}

template <class T>
__global__ void RLHF_COLUMN_BOUNDS(T, resident::kColumns) whiten_columns_kernel(
    const __grid_constant__ WhitenArgs args, Moments* measured, const Moments* known) {
  const Column column(args.rows);
  if (!column.live()) return;
  const auto read = [&](const Stretch& stretch) {
    return Entries<T, kStepsAhead>(args, stretch, stretch.inside());
  };
  Moments moments;
  if (known) {
    for (unsigned part = 0; part < gridDim.y; ++part) {
      moments = moments.merge(known[column.summary(part)]);
    }
  } else {
    Tally<T> tally;
    column.for_each_stretch([&](const Stretch& stretch) { tally.add(read(stretch)); });
    moments = tally.sums().moments();
  }
  if (measured) {
    measured[column.summary(blockIdx.y)] = moments;
    return;
  }
  const WhiteningOf<T> whitening = args.whitening(moments);
  column.for_each_stretch([&](const Stretch& stretch) {
    const auto entries = read(stretch);
    RLHF_UNROLL
    for (int i = 0; i < kStepsAhead; ++i) {
      if (i >= stretch.count) break;
      args.whitened.as<T>()[stretch.at(i)] = whitening(entries.x[i], entries.kept(i));
    }
  });
}

__global__ void RLHF_FINISH_BOUNDS merge_moments_kernel(const Moments* parts, int64_t count,
                                                        Moments* result) {
  const Moments merged = Group(kMostThreads).reduce_stored(parts, count);
  if (threadIdx.x == 0) *result = merged;
}

template <class T>
void measure_rows(const WhitenArgs& args, const Plan& plan, Moments* into, Context& context) {
  launch(whiten_rows_kernel<T>, plan, context, args, plan.lanes, into, nullptr, 0);
}

template <class T>
void whiten_rows(const WhitenArgs& args, Context& context) {
  const Plan plan = plan_moments(args.rows, wave(context, resident::kWhiten));
  const Moments* known = args.given;
  if (!known && plan.parts > 1) {
    Moments* measured = context.scratch<Moments>(args.rows.count * plan.parts);
    measure_rows<T>(args, plan, measured, context);
    known = measured;
  }
  const int64_t known_count = args.given ? args.given_count : plan.parts;
  launch(whiten_rows_kernel<T>, plan, context, args, plan.lanes, nullptr, known, known_count);
}

template <class T>
void whiten_columns(const WhitenArgs& args, Context& context) {
  const Plan plan = plan_columns(args.rows, wave(context, resident::kColumns));
  Moments* measured = nullptr;
  if (plan.parts > 1) {
    measured = context.scratch<Moments>(args.rows.count * args.rows.columns * plan.parts);
    launch(whiten_columns_kernel<T>, plan, context, args, measured, nullptr);
  }
  launch(whiten_columns_kernel<T>, plan, context, args, nullptr, measured);
}

}  // namespace

void whiten(const WhitenArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    using T = decltype(zero);
    args.rows.columns > 1 ? whiten_columns<T>(args, context) : whiten_rows<T>(args, context);
  });
}

void moments(const WhitenArgs& args, Moments* result, Context& context) {
  const Plan plan = plan_moments(args.rows, wave(context, resident::kWhiten));
  Moments* parts = plan.parts > 1 ? context.scratch<Moments>(plan.parts) : result;
  with_compute_type(args.compute,
                    [&](auto zero) { measure_rows<decltype(zero)>(args, plan, parts, context); });
  if (plan.parts > 1)
    launch(merge_moments_kernel, plan_blocks(1), context, parts, plan.parts, result);
}

}  // namespace rlhf::cuda
