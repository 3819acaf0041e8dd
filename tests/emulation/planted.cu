// Kernels with one fault each, to show that the emulation notices.
#include <cuda_runtime.h>

#include <string_view>

extern __shared__ double rlhf_shared[];

namespace {

// Reverses the block's entries of `data`.
template <bool kBarrier>
__global__ void reverse(double* data) {
  rlhf_shared[threadIdx.x] = data[threadIdx.x];
  if (kBarrier) __syncthreads();
  data[threadIdx.x] = rlhf_shared[blockDim.x - 1 - threadIdx.x];
}

__global__ void overrun(double* data) { data[threadIdx.x + 1] = 0; }

__global__ void shared_overrun(double*) { rlhf_shared[threadIdx.x + 1] = 0; }

__global__ void uninitialised(double* data) { data[threadIdx.x] = rlhf_shared[threadIdx.x]; }

__global__ void misaligned(double* data) {
  struct alignas(16) Pair {
    double at[2];
  };
  const Pair pair = *reinterpret_cast<const Pair*>(data + 1);
  data[0] = pair.at[0] + pair.at[1];
}

__global__ void missed_barrier(double*) {
  if (threadIdx.x == 5) return;
  __syncthreads();
}

__global__ void split_barrier(double*) {
  if (threadIdx.x < 32) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

__global__ void missed_shuffle(double* data) {
  if (threadIdx.x != 5) data[threadIdx.x] = __shfl_down_sync(0xffffffff, 1, 1);
}

__global__ void last_block_wins(double* data) {
  if (threadIdx.x == 0) data[0] = blockIdx.x;
}

constexpr std::pair<std::string_view, void (*)(double*)> kPlanted[] = {
    {"sound", reverse<true>},
    {"race", reverse<false>},
    {"overrun", overrun},
    {"shared_overrun", shared_overrun},
    {"uninitialised", uninitialised},
    {"misaligned", misaligned},
    {"missed_barrier", missed_barrier},
    {"split_barrier", split_barrier},
    {"missed_shuffle", missed_shuffle},
    {"last_block_wins", last_block_wins},
};

}  // namespace

// Returns the launch's error, or null.
extern "C" __attribute__((visibility("default"))) const char* emulation_run_planted(
    const char* name, double* data, unsigned grid_x, unsigned grid_y, unsigned threads,
    unsigned shared_bytes, bool on_current_stream) {
  const cudaLaunchConfig_t config{{grid_x, grid_y},
                                  threads,
                                  shared_bytes,
                                  on_current_stream ? emulation::kCurrentStream : nullptr};
  for (const auto& [known, kernel] : kPlanted) {
    if (known != name) continue;
    const cudaError_t error = cudaLaunchKernelEx(&config, kernel, data);
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
  }
  return "no such kernel";
}
