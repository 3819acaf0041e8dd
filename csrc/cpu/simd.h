// Vectors as wide as this translation unit's instruction set allows. Everything in cpu/ is
// compiled once per set, in the namespace RLHF_ISA.
//
// These are the compiler's own vector types, so the portable build becomes SSE2 or NEON.
// Intrinsics appear only where GCC would otherwise widen one lane at a time, or shuffle badly.
#pragma once

#include <utility>

#include "math/lanes.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace rlhf::RLHF_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using HalfFloats = float __attribute__((vector_size(kVectorBytes / 2)));

template <class T>
using Vector = std::conditional_t<sizeof(T) == 8, Doubles, Floats>;

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);

template <class To>
RLHF_INLINE To load_bytes(const void* from) {
  To to;
  memcpy(&to, from, sizeof(To));
  return to;
}

// V is a scalar or a vector, of T or (widening) of double.
template <class V, class T>
RLHF_INLINE V load(const T* from) {
  if constexpr (kLanes<V> == 1) {
    return *from;
  } else if constexpr (std::is_same_v<Lane<V>, T>) {
    return load_bytes<V>(from);
  } else {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
    return __builtin_convertvector(load_bytes<HalfFloats>(from), Doubles);
#endif
  }
}

template <class V, class T>
RLHF_INLINE void store(T* to, V x) {
  if constexpr (kLanes<V> == 1) {
    *to = static_cast<T>(x);
  } else if constexpr (std::is_same_v<Lane<V>, T>) {
    memcpy(to, &x, sizeof(x));
  } else {
    const HalfFloats narrow = __builtin_convertvector(x, HalfFloats);
    memcpy(to, &narrow, sizeof(narrow));
  }
}

// One byte per lane; non-zero is true.
template <class V>
RLHF_INLINE Mask<V> load_flags(const uint8_t* from) {
  if constexpr (kLanes<V> == 1) {
    return *from != 0;
  } else {
    Mask<V> wide;
#if defined(__AVX512F__)
    if constexpr (kLanes<V> == 16) {
      wide = (Mask<V>)_mm512_maskz_cvtepu8_epi32(0xffff, load_bytes<__m128i>(from));
    } else {
      wide =
          (Mask<V>)_mm512_maskz_cvtepu8_epi64(0xff, _mm_cvtsi64_si128(load_bytes<int64_t>(from)));
    }
#elif defined(__AVX2__)
    if constexpr (kLanes<V> == 8) {
      wide = (Mask<V>)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_bytes<int64_t>(from)));
    } else {
      wide = (Mask<V>)_mm256_cvtepu8_epi64(_mm_cvtsi32_si128(load_bytes<int32_t>(from)));
    }
#else
    if constexpr (kLanes<V> == 4) {
      wide = Mask<V>{from[0], from[1], from[2], from[3]};
    } else {
      wide = Mask<V>{from[0], from[1]};
    }
#endif
    return wide != 0;
  }
}

// Lane i of the result is lane kFirst + kStride * i of `low` followed by `high`.
template <int kFirst, int kStride, class V, int... kLane>
RLHF_INLINE V pick(V low, V high, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, (kFirst + kStride * kLane)...);
#else
  return __builtin_shuffle(low, high, Mask<V>{(kFirst + kStride * kLane)...});
#endif
}

// Lane i gets lane i + kBy of `x`; the last lanes come from `fill`.
template <int kBy, class V>
RLHF_INLINE V shift_down(V x, V fill) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i middle = _mm256_permute2x128_si256((__m256i)x, (__m256i)fill, 0x21);
  constexpr int kBytes = kBy * sizeof(Lane<V>);
  return (V)(kBytes == 16 ? middle : _mm256_alignr_epi8(middle, (__m256i)x, kBytes));
#else
  return pick<kBy, 1>(x, fill, std::make_integer_sequence<int, kLanes<V>>{});
#endif
}

template <class V>
RLHF_INLINE V lane_numbers() {
  V numbers{};
  RLHF_UNROLL
  for (int i = 0; i < kLanes<V>; ++i) numbers[i] = i;
  return numbers;
}

template <class V>
RLHF_INLINE V reversed(V x) {
  if constexpr (kLanes<V> == 1) {
    return x;
  } else {
    return pick<kLanes<V> - 1, -1>(x, x, std::make_integer_sequence<int, kLanes<V>>{});
  }
}

template <class V>
RLHF_INLINE V broadcast_first(V x) {
  return pick<0, 0>(x, x, std::make_integer_sequence<int, kLanes<V>>{});
}

template <class V, int kBy = kLanes<V> / 2>
RLHF_INLINE double sum_lanes(V x) {
  if constexpr (kBy == 0) {
    return x[0];
  } else {
    return sum_lanes<V, kBy / 2>(x + shift_down<kBy>(x, x));
  }
}

template <class V, int kBy = kLanes<V> / 2>
RLHF_INLINE Lane<V> max_lanes(V x) {
  if constexpr (kBy == 0) {
    return x[0];
  } else {
    return max_lanes<V, kBy / 2>(at_least(x, shift_down<kBy>(x, x)));
  }
}

template <class M>
RLHF_INLINE bool any_lane(M mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_epi8((__m256i)mask);
#else
  using Halves = int64_t __attribute__((vector_size(16)));
  return ((Halves)mask)[0] | ((Halves)mask)[1];
#endif
}

// Calls body(a zero, i) over [0, count): the zero is a V while one fits, then a single lane.
template <class V, class Body>
RLHF_INLINE void for_each_vector(int count, Body body) {
  int i = 0;
  for (; i + kLanes<V> <= count; i += kLanes<V>) body(V{}, i);
  for (; i < count; ++i) body(Lane<V>{}, i);
}

}  // namespace rlhf::RLHF_ISA
