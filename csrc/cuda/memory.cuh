// Global memory in any storage type.
//
// Reading has two halves. A fetch only issues loads, into raw words; the first use of a word is
// what waits for it. So a kernel fetches all its inputs, or the whole next tile, before it decodes
// any, and the run-time switch on the dtype costs no memory parallelism.
#pragma once

#include <cuda_runtime.h>

#include "cuda/plan.h"

namespace rlhf::cuda {

// Asks for the memory at `address` to be brought into L2. It takes no register, and never waits.
__device__ __forceinline__ void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

// kPack tokens of a row from `first`, a multiple of kPack. Those outside the span at hand belong
// to someone else: they are neither read nor written.
struct Pack {
  int64_t row;
  int64_t first;
  unsigned inside = (1u << kPack) - 1;  // A bit per token.
  int ahead;                            // From here to the pack to prefetch, or 0.

  // `step` leads to the thread's next pack.
  __device__ __forceinline__ Pack(int64_t row, int64_t first, Span span, int step)
      : row(row), first(first), ahead(kTilesAhead * step) {
    if (first < span.begin || first + kPack > span.end) {
      inside = ~0u << bounded(span.begin - first, 0, kPack) &
               ~(~0u << bounded(span.end - first, 0, kPack));
    }
    if (step > 0 ? first + ahead >= span.end : first + ahead < span.begin) ahead = 0;
  }

  __device__ __forceinline__ bool has(int i) const { return inside >> i & 1; }
  __device__ __forceinline__ bool whole() const { return inside == (1u << kPack) - 1; }
};

// `count` steps of one column, at most kStepsAhead.
struct Stretch {
  int64_t first;
  int64_t stride;
  int count;
  int64_t step;  // Of `first`, within its column.

  __device__ __forceinline__ unsigned inside() const { return ~(~0u << count); }
  __device__ __forceinline__ int64_t at(int i) const { return first + i * stride; }
};

// What one instruction moves, or two for 32 bytes.
template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount < 16 ? sizeof(Element) * kCount : 16) Vector {
  Element at[kCount];
};

// A flag's place in Fetched.
struct Flag {
  uint64_t bits;
};

// kCount elements on their way in, to be read as T: float, double or Flag.
template <class T, int kCount = kPack>
class Fetched {
 public:
  Fetched() = default;

  __device__ __forceinline__ Fetched(const Operand& from, const Pack& pack) {
    with_element(from,
                 [&](const auto* data) { fetch(data + from.index(pack.row, pack.first), pack); });
  }

  __device__ __forceinline__ Fetched(const Operand& from, const Stretch& stretch) {
    with_element(from, [&](const auto* data) {
      RLHF_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (i < stretch.count) put(i, data[stretch.at(i)]);
      }
    });
  }

  // What was not fetched is 0.
  __device__ __forceinline__ void decode(const Operand& from, T (&values)[kCount]) {
    if (from.dtype == kDtypeOf<T>) {
      memcpy(values, words_, sizeof(values));
    } else if (sizeof(T) == 8 && from.dtype == Dtype::kFloat32) {
      each(values, [](uint32_t word) { return bit_cast<float>(word); });
    } else {
      unpack(from);
      if (from.dtype == Dtype::kFloat16) {
        each(values, [](uint16_t word) { return from_float16(word); });
      } else {
        each(values, [](uint16_t word) { return from_bfloat16(word); });
      }
    }
  }

  // A bit per element. What was not fetched is false.
  __device__ __forceinline__ unsigned flags(const Operand& from) {
    const uint32_t truth = truth_bits(from.dtype);
    if (size_of(from.dtype) == 8) {
      const uint32_t high = truth_bits(from.dtype) >> 32;
      RLHF_UNROLL
      for (int i = 0; i < kCount; ++i) words_[i] = words_[2 * i] | (words_[2 * i + 1] & high);
    } else {
      unpack(from);
    }
    unsigned bits = 0;
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) bits |= ((words_[i] & truth) != 0) << i;
    return bits;
  }

  // The same, but an absent mask keeps everything in `all`.
  __device__ __forceinline__ unsigned kept(const Operand& mask, unsigned all) {
    return mask ? flags(mask) : all;
  }

 private:
  // Calls `body` with the data as unsigned integers of its size. No input is wider than T.
  template <class Body>
  static __device__ __forceinline__ void with_element(const Operand& from, Body body) {
    if (!from) return;
    const int size = size_of(from.dtype);
    if constexpr (std::is_same_v<T, Flag>) {
      if (size == 1) return body(from.as<uint8_t>());
    }
    if constexpr (sizeof(T) == 8) {
      if (size == 8) return body(from.as<uint64_t>());
    }
    size == 4 ? body(from.as<uint32_t>()) : body(from.as<uint16_t>());
  }

  // An element of 8 bytes takes two words. Widening the others to match would wait for them.
  template <class Element>
  __device__ __forceinline__ void put(int i, Element element) {
    if constexpr (sizeof(Element) == 8) {
      words_[2 * i] = element;
      words_[2 * i + 1] = element >> 32;
    } else {
      words_[i] = element;
    }
  }

  template <class Element>
  __device__ __forceinline__ void fetch(const Element* data, const Pack& pack) {
    // Narrow elements travel several to a word, and are taken apart only when decoded.
    constexpr int kWords = sizeof(Element) * kPack / 4;
    using Words = Vector<uint32_t, kWords>;
    if (pack.whole() && reinterpret_cast<uintptr_t>(data) % alignof(Words) == 0) {
      const Words words = *reinterpret_cast<const Words*>(data);
      RLHF_UNROLL
      for (int i = 0; i < kWords; ++i) words_[i] = words.at[i];
      packed_ = sizeof(Element) < 4;
    } else {
      RLHF_UNROLL
      for (int i = 0; i < kPack; ++i) {
        if (pack.has(i)) put(i, data[i]);
      }
    }
    if (pack.ahead) prefetch(data + pack.ahead);
  }

  // Leaves each element in the low bits of its own word; readers ignore the bits above.
  __device__ __forceinline__ void unpack(const Operand& from) {
    if (!packed_) return;
    const uint32_t low = words_[0];
    const bool bytes = std::is_same_v<T, Flag> && size_of(from.dtype) == 1;
    const uint32_t high = bytes ? low >> 16 : words_[1];
    const int bits = bytes ? 8 : 16;
    words_[1] = low >> bits;
    words_[2] = high;
    words_[3] = high >> bits;
  }

  template <class Convert>
  __device__ __forceinline__ void each(T (&values)[kCount], Convert convert) const {
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = convert(words_[i]);
  }

  uint32_t words_[kCount * sizeof(T) / 4] = {};
  bool packed_ = false;
};

// In PTX, as nvcc may otherwise share one element's store with the scalar branch of `store`, and
// then split up the rest.
template <class Element>
__device__ __forceinline__ void store_whole(Element* to, const Vector<Element, kPack>& values) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Element) == 4) {
    const auto& x = values.at;
    asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
                 : "memory");
  } else
#endif
  {
    *reinterpret_cast<Vector<Element, kPack>*>(to) = values;
  }
}

// Outputs are fresh allocations, so a whole pack of one is always aligned.
template <class Element>
__device__ __forceinline__ void store(Element* to, const Pack& pack,
                                      const Vector<Element, kPack>& values) {
  if (pack.whole()) {
    store_whole(to + pack.first, values);
  } else {
    RLHF_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (pack.has(i)) to[pack.first + i] = values.at[i];
    }
  }
}

// As `store`, for an output whose dtype may be narrower than T.
template <class T>
__device__ __forceinline__ void store_narrowed(const Output& to, const Pack& pack,
                                               const Vector<T, kPack>& values) {
  if (to.dtype == kDtypeOf<T>) return store(to.as<T>(), pack, values);
  Vector<float, kPack> floats;
  RLHF_UNROLL
  for (int i = 0; i < kPack; ++i) floats.at[i] = static_cast<float>(values.at[i]);
  if (sizeof(T) == 8 && to.dtype == Dtype::kFloat32) return store(to.as<float>(), pack, floats);
  Vector<uint16_t, kPack> halves;
  RLHF_UNROLL
  for (int i = 0; i < kPack; ++i) {
    halves.at[i] =
        to.dtype == Dtype::kFloat16 ? to_float16(floats.at[i]) : to_bfloat16(floats.at[i]);
  }
  store(to.as<uint16_t>(), pack, halves);
}

}  // namespace rlhf::cuda
