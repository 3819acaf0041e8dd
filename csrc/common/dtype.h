// Storage types, and the conversions of the 16-bit ones.
#pragma once

#include "common/portable.h"

namespace rlhf {

// The low four bits are the size in bytes. Integers are only flags, counts and offsets, so their
// signedness is not recorded.
enum class Dtype : uint8_t {
  kInt8 = 0x01,
  kInt16 = 0x02,
  kInt32 = 0x04,
  kInt64 = 0x08,
  kFloat16 = 0x12,
  kBFloat16 = 0x22,
  kFloat32 = 0x14,
  kFloat64 = 0x18,
};

RLHF_INLINE int size_of(Dtype dtype) { return static_cast<int>(dtype) & 0xf; }
RLHF_INLINE bool is_floating(Dtype dtype) { return static_cast<int>(dtype) > 0xf; }

template <class T>
constexpr Dtype kDtypeOf = sizeof(T) == 8 ? Dtype::kFloat64 : Dtype::kFloat32;

// The bits that make a flag true: all but a float's sign, as -0.0 is false.
RLHF_INLINE uint64_t truth_bits(Dtype dtype) {
  return ~uint64_t{0} >> (64 - 8 * size_of(dtype) + is_floating(dtype));
}

// Calls `body` with a float or a double, whichever `compute` names.
template <class Body>
inline void with_compute_type(Dtype compute, Body body) {
  compute == Dtype::kFloat64 ? body(double{}) : body(float{});
}

RLHF_INLINE float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

RLHF_INLINE uint16_t to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  return x != x ? 0x7fc0 : nearest_even >> 16;
}

// The host's versions of these two have no branches, so that loops over them vectorise.
RLHF_INLINE float from_float16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
#else
  const int32_t magnitude = bits & 0x7fff;
  const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const uint32_t normal = (magnitude << 13) + (rebias << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000u) << 16);
#endif
}

RLHF_INLINE uint16_t to_float16(float x) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7fffffff;
  const float size = bit_cast<float>(magnitude);
  const uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are: the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) & 0x7ff;
  const uint32_t finite = size < 0x1p-14f ? subnormal : normal;
  const uint32_t special = x != x ? 0x7e00 : 0x7c00;
  return (size < 0x1p16f ? finite : special) | (bits >> 16 & 0x8000);
#endif
}

}  // namespace rlhf
