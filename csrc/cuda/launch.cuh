// The only calls into the CUDA runtime that an op makes. None of them synchronises.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/kernels.h"
#include "cuda/plan.h"

// Without a minimum of blocks, ptxas picks a register budget of its own and spills to meet it.
#define RLHF_ROW_BOUNDS(T, blocks) __launch_bounds__(kMostThreads, resident::kCompiled<T, blocks>)
#define RLHF_COLUMN_BOUNDS(T, blocks) __launch_bounds__(kSmallBlock, sizeof(T) == 8 ? 1 : blocks)
#define RLHF_FINISH_BOUNDS __launch_bounds__(kMostThreads, 1)

namespace rlhf::cuda {

// Shared memory is one slot per warp, and one for the block's result; see Group.
constexpr int kSlotBytes = 64;

inline void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("rlhf_ext: CUDA error: ") + cudaGetErrorString(error));
  }
}

// How many blocks the card runs at once.
inline int64_t wave(const Context& context, int blocks_each) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, context.device));
  return count * blocks_each;
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Plan& plan, const Context& context,
            const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  // Too many blocks must fail the launch, not wrap around.
  config.gridDim = dim3(lesser(plan.blocks, UINT32_MAX), plan.parts);
  config.blockDim = dim3(plan.threads);
  config.dynamicSmemBytes = (plan.threads / kWarp + 1) * kSlotBytes + plan.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace rlhf::cuda
