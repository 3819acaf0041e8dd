// Stands in for the CUDA runtime, so that the host compiler can build the kernels and their
// launchers unchanged. It has only what they use: anything else fails to compile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>

#define __global__
#define __host__
#define __device__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// Only `extern __shared__` can be poisoned and bounded. On a static array this does not compile.
#define __shared__ __attribute__((weak))

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
struct cudaFuncAttributes {};
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulation {

// The only stream that launches are accepted on.
extern const cudaStream_t kCurrentStream;

// Which call in the source a thread has stopped at.
struct Site {
  const char* file;
  int line;

  constexpr Site(const char* file = __builtin_FILE(), int line = __builtin_LINE())
      : file(file), line(line) {}
};

enum class Exchange { kIndexed, kDown, kAny };

cudaError_t launch(const cudaLaunchConfig_t& config, size_t parameter_bytes, void (*thread)(void*),
                   void* state);
uint32_t exchange(Exchange kind, unsigned mask, uint32_t value, int lane, int width, Site site);
bool barrier(bool vote, Site site);

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  const std::tuple<Parameters...> copies(arguments...);
  auto thread = [&] { std::apply(kernel, copies); };
  const auto run = [](void* state) { (*static_cast<decltype(thread)*>(state))(); };
  return emulation::launch(*config, sizeof(copies), run, &thread);
}

inline void __syncthreads(emulation::Site site = {}) { emulation::barrier(false, site); }

inline int __syncthreads_or(int vote, emulation::Site site = {}) {
  return emulation::barrier(vote, site);
}

inline uint32_t __shfl_sync(unsigned mask, uint32_t value, int lane, int width = 32,
                            emulation::Site site = {}) {
  return exchange(emulation::Exchange::kIndexed, mask, value, lane, width, site);
}

inline uint32_t __shfl_down_sync(unsigned mask, uint32_t value, int distance, int width = 32,
                                 emulation::Site site = {}) {
  return exchange(emulation::Exchange::kDown, mask, value, distance, width, site);
}

inline int __any_sync(unsigned mask, int vote, emulation::Site site = {}) {
  return exchange(emulation::Exchange::kAny, mask, vote != 0, 0, 32, site);
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
