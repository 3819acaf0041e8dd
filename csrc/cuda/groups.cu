// group_advantages: a warp for each place where a group may begin.
#include "cuda/group.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

__global__ void RLHF_FINISH_BOUNDS group_advantages_kernel(const __grid_constant__ GroupArgs args) {
  const Group warp(kWarp);
  const int64_t start = int64_t{blockIdx.x} * warp.rows_per_block() + threadIdx.x / kWarp;
  if (start >= args.starts()) return;
  if (const Span group = args.group(start); group.size() > 0) args.normalise(group, warp);
}

}  // namespace

void group_advantages(const GroupArgs& args, Context& context) {
  launch(group_advantages_kernel, plan_warps(args.starts()), context, args);
}

}  // namespace rlhf::cuda
