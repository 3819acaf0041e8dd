// How a kernel sees its tensors.
#pragma once

#include "common/dtype.h"

namespace rlhf {

// An input. Kernels number tokens as the contiguous outputs do; an input's rows may lie further
// apart (`x[:, :-1]`) or closer (an expanded row), by `gap` elements.
struct Operand {
  const void* data = nullptr;
  int64_t gap = 0;
  Dtype dtype = Dtype::kFloat32;

  RLHF_INLINE explicit operator bool() const { return data != nullptr; }

  RLHF_INLINE int64_t index(int64_t row, int64_t token) const { return token + row * gap; }

  template <class Element>
  RLHF_INLINE const Element* as() const {
    return static_cast<const Element*>(data);
  }

  // The readers below switch on the dtype each time: they are for what is read once a row.

  RLHF_INLINE int64_t integer(int64_t i) const {
    return dtype == Dtype::kInt32 ? as<int32_t>()[i] : as<int64_t>()[i];
  }

  RLHF_INLINE double real(int64_t i) const {
    if (dtype == Dtype::kFloat64) return as<double>()[i];
    if (dtype == Dtype::kFloat32) return as<float>()[i];
    const uint16_t bits = as<uint16_t>()[i];
    return dtype == Dtype::kFloat16 ? from_float16(bits) : from_bfloat16(bits);
  }

  RLHF_INLINE bool flag(int64_t i) const {
    const int size = size_of(dtype);
    const uint64_t bits = size == 1   ? as<uint8_t>()[i]
                          : size == 2 ? as<uint16_t>()[i]
                          : size == 4 ? as<uint32_t>()[i]
                                      : as<uint64_t>()[i];
    return bits & truth_bits(dtype);
  }
};

// A coefficient that cannot be negative, given as a number or as a 0-d tensor.
struct Coefficient {
  Operand tensor;
  double number = 0;

  RLHF_INLINE double raw() const {
    if (!tensor) return number;
    return is_floating(tensor.dtype) ? tensor.real(0) : static_cast<double>(tensor.integer(0));
  }

  // A device cannot raise without synchronising, so there a bad value turns the results to NaN.
  RLHF_INLINE double value() const {
    const double x = raw();
    return x >= 0 ? x : kNaN;
  }
};

// A fresh, contiguous tensor.
struct Output {
  void* data = nullptr;
  int64_t size = 0;
  Dtype dtype = Dtype::kFloat32;

  RLHF_INLINE explicit operator bool() const { return data != nullptr; }

  template <class Element>
  RLHF_INLINE Element* as() const {
    return static_cast<Element*>(data);
  }

  RLHF_INLINE void set(int64_t i, double x) const {
    const float narrow = static_cast<float>(x);
    if (dtype == Dtype::kFloat64) {
      as<double>()[i] = x;
    } else if (dtype == Dtype::kFloat32) {
      as<float>()[i] = narrow;
    } else {
      as<uint16_t>()[i] = dtype == Dtype::kFloat16 ? to_float16(narrow) : to_bfloat16(narrow);
    }
  }
};

}  // namespace rlhf
