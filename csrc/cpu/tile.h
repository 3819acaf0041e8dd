// Kernels work on tiles small enough for L1, in the compute type. An input already in that form
// is read in place; any other is converted first, so no kernel is a template on storage types.
#pragma once

#include "common/rows.h"
#include "cpu/simd.h"

namespace rlhf::RLHF_ISA {

constexpr int kTile = 512;
// Room to pad with one store of a fixed size.
constexpr int kSlack = kLanes<Floats>;

template <class T>
struct alignas(64) Buffer {
  T at[kTile + kSlack];
};

template <class T>
constexpr Buffer<T> filled(T value) {
  Buffer<T> buffer{};
  for (T& element : buffer.at) element = value;
  return buffer;
}

template <class T>
inline constexpr Buffer<T> kZeros = filled<T>(0);
template <class T>
inline constexpr Buffer<T> kOnes = filled<T>(1);

// Calling memset would take as long as a short row's arithmetic.
template <class T>
RLHF_INLINE void clear(T* array, int begin, int end) {
  using V = Vector<T>;
  if (end - begin >= kLanes<V>) {
    const V zero = opaque(V{});
    for (int i = end - kLanes<V>; i > begin; i -= kLanes<V>) store(array + i, zero);
    store(array + begin, zero);
  } else if (begin < end) {
    memset(array + begin, 0, (end - begin) * sizeof(T));
  }
}

// T is float, double, or uint8_t for flags.
template <class T>
void convert(const Operand& from, int64_t index, int count, T* to);
template <class T>
void convert(const T* from, int count, const Output& to, int64_t index);

// `size` tokens of a row, from `first`. Kernels without a scalar tail go on to `padded`: what lies
// between reads as 0, so a mask selects it away, and is not written.
struct Tile {
  int64_t row;
  int64_t first;
  int size;
  int padded = size;

  // An absent operand reads as `absent`.
  template <class T>
  RLHF_INLINE const T* read(const Operand& from, Buffer<T>& buffer,
                            const Buffer<T>& absent = kZeros<T>) const {
    const int64_t index = from.index(row, first);
    if (padded == size) {
      if (!from) return absent.at;
      if (from.dtype == (sizeof(T) == 1 ? Dtype::kInt8 : kDtypeOf<T>)) return from.as<T>() + index;
    }
    if (from) {
      convert(from, index, size, buffer.at);
    } else {
      memcpy(buffer.at, absent.at, size * sizeof(T));
    }
    if (padded != size) memset(buffer.at + size, 0, kSlack * sizeof(T));
    return buffer.at;
  }

  RLHF_INLINE const uint8_t* read_mask(const Operand& mask, Buffer<uint8_t>& buffer) const {
    return read(mask, buffer, kOnes<uint8_t>);
  }

  // Where to put this tile of `to`; `commit` then finishes the job. An absent output is dropped.
  template <class T>
  RLHF_INLINE T* target(const Output& to, Buffer<T>& buffer) const {
    return to && writes_in_place<T>(to) ? to.as<T>() + first : buffer.at;
  }

  template <class T>
  RLHF_INLINE void commit(const Output& to, const Buffer<T>& buffer) const {
    if (to && !writes_in_place<T>(to)) convert(buffer.at, size, to, first);
  }

  template <class T>
  RLHF_INLINE bool writes_in_place(const Output& to) const {
    return padded == size && to.dtype == kDtypeOf<T>;
  }
};

// Calls body(tile) along `span`, with each tile padded to a multiple of kMultiple.
template <int kMultiple = 1, class Body>
RLHF_INLINE void for_each_tile(int64_t row, Span span, Body body) {
  for (int64_t first = span.begin; first < span.end; first += kTile) {
    const int size = lesser(kTile, span.end - first);
    body(Tile{row, first, size, (size + kMultiple - 1) / kMultiple * kMultiple});
  }
}

}  // namespace rlhf::RLHF_ISA
