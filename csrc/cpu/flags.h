// Where a tile's mask is set. Most tiles of a padded batch are one run of tokens, or none.
#pragma once

#include "cpu/tile.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace rlhf::RLHF_ISA {

// Bit i says whether flags[i] is not 0, for the 8, 16 or 32 flags from there.
template <int kCount>
RLHF_INLINE uint64_t flag_bits(const uint8_t* flags) {
#if defined(__SSE2__)
  const __m128i bytes =
      kCount == 16 ? load_bytes<__m128i>(flags) : _mm_cvtsi64_si128(load_bytes<int64_t>(flags));
  return _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, __m128i{})) ^ 0xffff;
#else
  uint64_t bits = 0;
  for (int i = 0; i < kCount; i += 8) {
    // The sum sets the top bit of each byte that is not 0, and the product gathers those bits.
    constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
    const uint64_t bytes = load_bytes<uint64_t>(flags + i);
    bits |= ((((bytes & kLow) + kLow) | bytes) & ~kLow) * 0x0002040810204081 >> 56 << i;
  }
  return bits;
#endif
}

template <>
RLHF_INLINE uint64_t flag_bits<32>(const uint8_t* flags) {
#if defined(__AVX2__)
  const __m256i unset = _mm256_cmpeq_epi8(load_bytes<__m256i>(flags), __m256i{});
  return ~static_cast<uint32_t>(_mm256_movemask_epi8(unset));
#else
  return flag_bits<16>(flags) | flag_bits<16>(flags + 16) << 16;
#endif
}

// The same for up to 64 flags. The last load overlaps the one before, to stay in bounds.
RLHF_INLINE uint64_t flag_bits(const uint8_t* flags, int count) {
  if (count >= 32) return flag_bits<32>(flags) | flag_bits<32>(flags + count - 32) << (count - 32);
  if (count >= 16) return flag_bits<16>(flags) | flag_bits<16>(flags + count - 16) << (count - 16);
  if (count >= 8) return flag_bits<8>(flags) | flag_bits<8>(flags + count - 8) << (count - 8);
  uint64_t bits = 0;
  for (int i = 0; i < count; ++i) bits |= uint64_t{flags[i] != 0} << i;
  return bits;
}

// From the first flag that is set to just past the last. With none set, both are 0.
struct Extent {
  int begin = 0;
  int end = 0;
  int count = 0;

  RLHF_INLINE bool has_holes() const { return count != end - begin; }

  template <class V>
  RLHF_INLINE Extent in_whole() const {
    return {begin & -kLanes<V>, (end + kLanes<V> - 1) & -kLanes<V>, count};
  }

  template <class T>
  RLHF_INLINE void clear_around(T* array, int size) const {
    clear(array, 0, begin);
    clear(array, end, size);
  }
};

RLHF_INLINE Extent extent_of(const uint8_t* flags, int size) {
  int i = 0;
  while (i + 64 <= size && (flag_bits<32>(flags + i) & flag_bits<32>(flags + i + 32)) == 0xffffffff)
    i += 64;
  Extent extent{0, i, i};
  const auto include = [&](uint64_t bits) {
    if (bits == 0) return;
    if (extent.count == 0) extent.begin = i + __builtin_ctzll(bits);
    extent.end = i + 64 - __builtin_clzll(bits);
    extent.count += __builtin_popcountll(bits);
  };
  for (; i + 64 <= size; i += 64) include(flag_bits(flags + i, 64));
  if (i < size) include(flag_bits(flags + i, size - i));
  return extent;
}

}  // namespace rlhf::RLHF_ISA
