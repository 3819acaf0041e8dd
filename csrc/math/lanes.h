// Formulas are templates on V: a float or a double in a CUDA thread, a SIMD vector on a CPU.
// Operators, comparisons and `?:` mean the same on both, so only constants need help.
#pragma once

#include <type_traits>

#include "common/portable.h"

namespace rlhf {

// What comparing two V gives.
template <class V>
using Mask = decltype(V{} < V{});

template <class V, bool kScalar = std::is_arithmetic_v<V>>
struct LaneTraits {
  using Lane = V;
  using Bits = std::conditional_t<sizeof(V) == 8, int64_t, int32_t>;
};

template <class V>
struct LaneTraits<V, false> {
  using Lane = std::decay_t<decltype(V{}[0])>;
  using Bits = Mask<V>;
};

template <class V>
using Lane = typename LaneTraits<V>::Lane;

template <class V>
RLHF_INLINE V splat(double x) {
  return static_cast<Lane<V>>(x) - V{};
}

template <class V>
RLHF_INLINE V indicator(Mask<V> condition) {
  return condition ? splat<V>(1) : V{};
}

// Hides a constant from GCC, which makes one x86 instruction of a maximum only if it sees none.
template <class V>
RLHF_INLINE V opaque(V x) {
#if defined(__x86_64__) && !defined(__CUDACC__)
  if constexpr (!std::is_arithmetic_v<V>) asm("" : "+v"(x));
#endif
  return x;
}

// One instruction wherever there is one. nvcc would otherwise leave that to a later stage.
template <class V>
RLHF_INLINE V multiply_add(V a, V b, V c) {
  if constexpr (kOnDevice) {
    return fma(a, b, c);
  } else {
    return a * b + c;
  }
}

// A NaN in x passes through these three, which fmin and fmax would not allow. One in a bound may
// pass too.
template <class V>
RLHF_INLINE V at_least(V x, V low) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<V, float>) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(low));
    return x;
  } else
#endif
  {
    return low > x ? low : x;
  }
}

template <class V>
RLHF_INLINE V at_most(V x, V high) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<V, float>) {
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(high));
    return x;
  } else
#endif
  {
    return high < x ? high : x;
  }
}

template <class V>
RLHF_INLINE V clamp(V x, double low, double high) {
  return at_most(at_least(x, opaque(splat<V>(low))), opaque(splat<V>(high)));
}

template <class V>
RLHF_INLINE V magnitude(V x) {
  using Bits = typename LaneTraits<V>::Bits;
  return bit_cast<V>(bit_cast<Bits>(x) & ~bit_cast<Bits>(splat<V>(-0.0)));
}

// Strictly outside [-limit, limit]; false for NaN.
template <class V>
RLHF_INLINE Mask<V> exceeds(V x, double limit) {
  return magnitude(x) > splat<V>(limit);
}

}  // namespace rlhf
