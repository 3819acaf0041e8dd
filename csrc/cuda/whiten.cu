// One launch measures and whitens a sequence that one group or thread can take. A split one takes
// two: the first leaves each part's moments, and every part of the second merges them itself.
#include "cuda/group.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

// Calls body(i, x, keep) for each of the kCount places of a Pack or a Stretch.
template <class T, int kCount, class Where, class Body>
__device__ __forceinline__ void for_each_entry(const WhitenArgs& args, const Where& where,
                                               unsigned inside, Body body) {
  Fetched<T, kCount> fetched(args.x, where);
  const unsigned keep = Fetched<Flag, kCount>(args.mask, where).kept(args.mask, inside);
  T x[kCount];
  fetched.decode(args.x, x);
  RLHF_UNROLL
  for (int i = 0; i < kCount; ++i) body(i, x[i], keep >> i & 1);
}

// With `measured`, writes the parts' moments there and stops. With `known`, takes the row's
// moments from `known_count` of those.
template <class T>
__global__ void RLHF_ROW_BOUNDS(T, kBlocksToFill) whiten_rows_kernel(
    const __grid_constant__ WhitenArgs args, int lanes, Moments* measured, const Moments* known,
    int64_t known_count) {
  const Group group(lanes);
  const Piece piece = group.piece(args.rows, blockIdx.x);
  Moments moments;
  if (known) {
    moments = group.reduce(known + piece.row * known_count, known_count);
  } else {
    ShiftedSums<> sums;
    group.for_each_pack(piece, [&](const Pack& pack) {
      for_each_entry<T, kPack>(args, pack, pack.inside,
                               [&](int, T x, bool keep) { sums.add(x, keep); });
    });
    moments = group.reduce(sums.moments());
  }
  if (measured) {
    if (piece.live && group.lane == 0) measured[piece.row * gridDim.y + blockIdx.y] = moments;
    return;
  }
  const Whitening<> whitening = args.whitening(moments);
  group.for_each_pack(piece, [&](const Pack& pack) {
    Vector<T, kPack> whitened;
    for_each_entry<T, kPack>(args, pack, pack.inside, [&](int i, T x, bool keep) {
      whitened.at[i] = static_cast<T>(whitening(x, keep));
    });
    store(args.whitened.as<T>(), pack, whitened);
  });
}

template <class T>
__global__ void RLHF_COLUMN_BOUNDS(T) whiten_columns_kernel(const __grid_constant__ WhitenArgs args,
                                                            Moments* measured,
                                                            const Moments* known) {
  const Column column(args.rows);
  if (!column.live()) return;
  const auto for_each_step = [&](auto body) {
    column.for_each_stretch([&](const Stretch& stretch) {
      for_each_entry<T, kStepsAhead>(args, stretch, ~0u, [&](int i, T x, bool keep) {
        if (i < stretch.count) body(stretch.at(i), x, keep);
      });
    });
  };
  Moments moments;
  if (known) {
    for (unsigned part = 0; part < gridDim.y; ++part) {
      moments = moments.merge(known[column.summary(part)]);
    }
  } else {
    ShiftedSums<> sums;
    for_each_step([&](int64_t, T x, bool keep) { sums.add(x, keep); });
    moments = sums.moments();
  }
  if (measured) {
    measured[column.summary(blockIdx.y)] = moments;
    return;
  }
  const Whitening<> whitening = args.whitening(moments);
  for_each_step([&](int64_t token, T x, bool keep) {
    args.whitened.as<T>()[token] = static_cast<T>(whitening(x, keep));
  });
}

__global__ void RLHF_FINISH_BOUNDS merge_moments_kernel(const Moments* parts, int64_t count,
                                                        Moments* result) {
  const Moments merged = Group(kMostThreads).reduce(parts, count);
  if (threadIdx.x == 0) *result = merged;
}

// Moments are merged by striding over them, so a row may have more parts than a block has lanes.
Plan plan_whiten(const Rows& rows, const Context& context) {
  const int64_t blocks = wave(context);
  return plan_rows(rows, blocks, blocks);
}

template <class T>
void measure_rows(const WhitenArgs& args, const Plan& plan, Moments* into, Context& context) {
  launch(whiten_rows_kernel<T>, plan, context, args, plan.lanes, into, nullptr, 0);
}

template <class T>
void whiten_rows(const WhitenArgs& args, Context& context) {
  const Plan plan = plan_whiten(args.rows, context);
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
  const Plan plan = plan_columns(args.rows, wave(context));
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
  const Plan plan = plan_whiten(args.rows, context);
  Moments* parts = plan.parts > 1 ? context.scratch<Moments>(plan.parts) : result;
  with_compute_type(args.compute,
                    [&](auto zero) { measure_rows<decltype(zero)>(args, plan, parts, context); });
  if (plan.parts > 1)
    launch(merge_moments_kernel, plan_blocks(1), context, parts, plan.parts, result);
}

}  // namespace rlhf::cuda
