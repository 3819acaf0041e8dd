// Conversions between storage and compute types: plain loops that the compiler vectorises.
#include "cpu/tile.h"

namespace rlhf::RLHF_ISA {
namespace {

template <class From, class To, class Function>
void transform(const From* __restrict from, int count, To* __restrict to, Function function) {
  for (int i = 0; i < count; ++i) to[i] = function(from[i]);
}

template <class Bits>
void convert_flags(const Operand& from, int64_t index, int count, uint8_t* to) {
  const Bits truth = truth_bits(from.dtype);
  transform(from.as<Bits>() + index, count, to, [=](Bits bits) { return (bits & truth) != 0; });
}

constexpr auto kSame = [](auto x) { return x; };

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
      case Dtype::kFloat16:
        return transform(from.as<uint16_t>() + index, count, to,
                         [](uint16_t bits) { return from_float16(bits); });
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
    case Dtype::kFloat16:
      return transform(from, count, to.as<uint16_t>() + index, [](T x) { return to_float16(x); });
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
