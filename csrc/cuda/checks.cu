// The checks that only the device can make.
#include "cuda/group.cuh"
#include "cuda/ops.h"

namespace rlhf::cuda {
namespace {

// Runs after the op itself, whose spans were clamped: it stayed in bounds, but wrote nonsense.
__global__ void RLHF_FINISH_BOUNDS
reject_bad_offsets_kernel(const Rows rows, const __grid_constant__ Outputs outputs) {
  bool bad = false;
  for (int64_t i = blockIdx.x * kMostThreads + threadIdx.x; i <= rows.count;
       i += gridDim.x * kMostThreads) {
    bad |= !rows.offset_ok(i);
  }
  if (!__syncthreads_or(bad)) return;
  for (const Output& output : outputs.at) {
    for (int64_t i = threadIdx.x; i < output.size; i += kMostThreads) output.set(i, kNaN);
  }
}

}  // namespace

void reject_bad_offsets(const Rows& rows, const Outputs& outputs, Context& context) {
  launch(reject_bad_offsets_kernel, plan_offsets(rows), context, rows, outputs);
}

const char* probe() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, reject_bad_offsets_kernel);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace rlhf::cuda
