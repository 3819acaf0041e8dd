// Conversions between storage and compute types: mostly plain loops that the compiler vectorises.
#include "cpu/tile.h"

namespace rlhf::RLHF_ISA {
namespace {

template <class From, class To, class Function>
void transform(const From* __restrict from, int count, To* __restrict to, Function function) {
  for (int i = 0; i < count; ++i) to[i] = function(from[i]);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// 32 flags of 64 bits to bytes. A saturating pack keeps what is not 0 so, and needs no comparison.
RLHF_INLINE void pack_flags(const uint64_t* from, uint64_t truth, uint8_t* to) {
  const auto four = [&](int i) {
    return load_bytes<__m256i>(from + i) & _mm256_set1_epi64x(truth);
  };
  const auto eight = [&](int i) { return _mm256_packs_epi32(four(i), four(i + 4)); };
  const auto sixteen = [&](int i) { return _mm256_packs_epi32(eight(i), eight(i + 8)); };
  // The packs work within halves, which end up with alternate pairs.
  const __m256i bytes = _mm256_packs_epi16(sixteen(0), sixteen(16));
  const __m128i low = _mm256_castsi256_si128(bytes), high = _mm256_extracti128_si256(bytes, 1);
  const __m128i ordered[] = {_mm_unpacklo_epi16(low, high), _mm_unpackhi_epi16(low, high)};
  memcpy(to, ordered, 16);
  memcpy(to + 16, ordered + 1, 16);
}
#endif

template <class Bits>
void convert_flags(const Operand& from, int64_t index, int count, uint8_t* to) {
  const Bits truth = truth_bits(from.dtype);
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Bits) == 8) {
    for (const Bits* flags = from.as<Bits>(); count >= 32; count -= 32, index += 32, to += 32) {
      pack_flags(flags + index, truth, to);
    }
  }
#endif
  transform(from.as<Bits>() + index, count, to, [=](Bits bits) { return (bits & truth) != 0; });
}

constexpr auto kSame = [](auto x) { return x; };

// These two return how many halves the processor's own instructions have converted.
template <class T>
int widen_halves([[maybe_unused]] const uint16_t* from, [[maybe_unused]] int count,
                 [[maybe_unused]] T* to) {
  int i = 0;
#ifdef __F16C__
  if constexpr (sizeof(T) == 4) {
    for (; i + 8 <= count; i += 8)
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(load_bytes<__m128i>(from + i)));
  }
#endif
  return i;
}

template <class T>
int narrow_to_halves([[maybe_unused]] const T* from, [[maybe_unused]] int count,
                     [[maybe_unused]] uint16_t* to) {
  int i = 0;
#ifdef __F16C__
  if constexpr (sizeof(T) == 4) {
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      memcpy(to + i, &halves, sizeof(halves));
    }
  }
#endif
  return i;
}

}  // namespace

template <class T>
void convert(const Operand& from, int64_t index, int count, T* to) {
  if constexpr (sizeof(T) == 1) {
    switch (size_of(from.dtype)) {
      case 1:
        return convert_flags<uint8_t>(from, index, count, to);
      case 2:
        return convert_flags<uint16_t>(from, index, count, to);
      case 4:
        return convert_flags<uint32_t>(from, index, count, to);
      default:
        return convert_flags<uint64_t>(from, index, count, to);
    }
  } else {
    switch (from.dtype) {
      case Dtype::kFloat16: {
        const uint16_t* halves = from.as<uint16_t>() + index;
        const int done = widen_halves(halves, count, to);
        return transform(halves + done, count - done, to + done,
                         [](uint16_t bits) { return from_float16(bits); });
      }
      case Dtype::kBFloat16:
        return transform(from.as<uint16_t>() + index, count, to,
                         [](uint16_t bits) { return from_bfloat16(bits); });
      case Dtype::kFloat32:
        return transform(from.as<float>() + index, count, to, kSame);
      default:
        return transform(from.as<double>() + index, count, to, kSame);
    }
  }
}

template <class T>
void convert(const T* from, int count, const Output& to, int64_t index) {
  switch (to.dtype) {
    case Dtype::kFloat16: {
      uint16_t* halves = to.as<uint16_t>() + index;
      const int done = narrow_to_halves(from, count, halves);
      return transform(from + done, count - done, halves + done, [](T x) { return to_float16(x); });
    }
    case Dtype::kBFloat16:
      return transform(from, count, to.as<uint16_t>() + index, [](T x) { return to_bfloat16(x); });
    case Dtype::kFloat32:
      return transform(from, count, to.as<float>() + index, kSame);
    default:
      return transform(from, count, to.as<double>() + index, kSame);
  }
}

template void convert(const Operand&, int64_t, int, uint8_t*);
template void convert(const Operand&, int64_t, int, float*);
template void convert(const Operand&, int64_t, int, double*);
template void convert(const float*, int, const Output&, int64_t);
template void convert(const double*, int, const Output&, int64_t);

}  // namespace rlhf::RLHF_ISA
