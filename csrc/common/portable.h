// The little that code shared by the host and the device needs from its compiler.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

// Forced inlining is also what makes these headers safe to compile once per instruction set: an
// out-of-line copy built for AVX-512 could otherwise be the one the linker keeps for everyone.
#ifdef __CUDACC__
#define RLHF_INLINE __host__ __device__ __forceinline__
#else
#define RLHF_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__)
#define RLHF_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define RLHF_UNROLL
#else
#define RLHF_UNROLL _Pragma("GCC unroll 16")
#endif

// For a loop that is usually short, whose unrolling would only take a GPU's registers.
#ifdef __CUDA_ARCH__
#define RLHF_ROLLED _Pragma("unroll 1")
#else
#define RLHF_ROLLED
#endif

namespace rlhf {

constexpr double kNaN = NAN;

#ifdef __CUDA_ARCH__
constexpr bool kOnDevice = true;
#else
constexpr bool kOnDevice = false;
#endif

template <class To, class From>
RLHF_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

RLHF_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
RLHF_INLINE int64_t greater(int64_t a, int64_t b) { return a < b ? b : a; }
RLHF_INLINE int64_t bounded(int64_t x, int64_t low, int64_t high) {
  return lesser(greater(x, low), high);
}
RLHF_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace rlhf
