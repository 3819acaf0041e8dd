#include "cuda/group.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

// Finishes whole rows itself, and leaves the parts of split ones in `pieces`.
template <class T>
__global__ void RLHF_ROW_BOUNDS(T, resident::kKlRewards) kl_rewards_kernel(
    const __grid_constant__ KlRewardsArgs args, int lanes, RowKl* pieces) {
  const Group group(lanes);
  const Piece piece = group.piece(args.rows, blockIdx.x);
  const T beta = static_cast<T>(args.beta.value());
  RowKl own;
  group.for_each_pack(piece, [&](const Pack& pack) {
    Fetched<T> fetched_logprobs(args.logprobs, pack), fetched_ref(args.ref_logprobs, pack);
    const unsigned keep = Fetched<Flag>(args.mask, pack).kept(args.mask, pack.inside);
    T logprobs[kPack], ref[kPack];
    fetched_logprobs.decode(args.logprobs, logprobs);
    fetched_ref.decode(args.ref_logprobs, ref);
    Vector<T, kPack> rewards;
    T kl = 0;
    RLHF_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const Penalty<T> p = penalty<T>(args.estimator, beta, logprobs[i], ref[i], keep >> i & 1);
      kl += p.kl;
      rewards.at[i] = p.reward;
    }
    if (args.rewards) store(args.rewards.as<T>(), pack, rewards);
    own = own.merge({kl, keep ? pack.first + (31 - __clz(keep)) : -1, __popc(keep)});
  });

  const RowKl whole = group.reduce(own);
  if (!piece.live) return;
  if (pieces) {
    if (group.lane == 0) pieces[piece.row * gridDim.y + blockIdx.y] = whole;
  } else if (whole.last < 0 ? group.lane == 0 : own.last == whole.last) {
    // The thread that stored the last penalty adds the score to it, so no fence is needed.
    args.finish_row<T>(piece.row, whole);
  }
}

template <class T>
__global__ void RLHF_FINISH_BOUNDS finish_rows_kernel(const __grid_constant__ KlRewardsArgs args,
                                                      const RowKl* pieces, int parts) {
  const int64_t row = blockIdx.x;
  const RowKl whole = Group(kMostThreads).reduce_stored(pieces + row * parts, parts);
  if (threadIdx.x == 0) args.finish_row<T>(row, whole);
}

template <class T>
void run(const KlRewardsArgs& args, Context& context) {
  const Plan plan = plan_rows(args.rows, wave(context, resident::kKlRewards));
  RowKl* pieces = plan.parts > 1 ? context.scratch<RowKl>(args.rows.count * plan.parts) : nullptr;
  launch(kl_rewards_kernel<T>, plan, context, args, plan.lanes, pieces);
  if (pieces) {
    launch(finish_rows_kernel<T>, plan_blocks(args.rows.count), context, args, pieces, plan.parts);
  }
}

}  // namespace

void kl_rewards(const KlRewardsArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) { run<decltype(zero)>(args, context); });
}

}  // namespace rlhf::cuda
