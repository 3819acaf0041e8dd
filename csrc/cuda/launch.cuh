// The only calls into the CUDA runtime that an op makes. None of them synchronises.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/kernels.h"
#include "cuda/plan.h"

// Compute capability 12 needs more registers for the same code, and has less bandwidth to fill.
#if __CUDA_ARCH__ >= 1200
#define RLHF_RESIDENT(blocks) kBlocksAt128Registers
#else
#define RLHF_RESIDENT(blocks) blocks
#endif

// Without a minimum of blocks, ptxas picks a register budget of its own and spills to meet it.
// float64 is for checking results, and gets all the registers it wants.
#define RLHF_ROW_BOUNDS(T, blocks) \
  __launch_bounds__(kMostThreads, sizeof(T) == 8 ? 1 : RLHF_RESIDENT(blocks))
#define RLHF_COLUMN_BOUNDS(T) __launch_bounds__(kSmallBlock, sizeof(T) == 8 ? 1 : kBlocksToFill)
#define RLHF_FINISH_BOUNDS __launch_bounds__(kMostThreads, 1)

namespace rlhf::cuda {

// Shared memory is one slot per warp; see Group.
constexpr int kSlotBytes = 64;

inline void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("rlhf_ext: CUDA error: ") + cudaGetErrorString(error));
  }
}

// How many blocks the card runs at once.
inline int64_t wave(const Context& context, int blocks_each = kBlocksToFill) {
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
  config.dynamicSmemBytes = plan.threads / kWarp * kSlotBytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace rlhf::cuda
