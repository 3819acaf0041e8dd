// Rows of logits in 128-bit accesses, wherever the rows start.
//
// With an odd vocabulary, such as GPT-2's, few rows start on a 16-byte boundary. So a piece of a
// row is a few loose columns at each end, and aligned chunks between them. Chunks follow one
// tensor, the anchor. Another may be out of step with it, as `logits[:, :-1]` is with its
// gradient: that one loads an extra 16 bytes, which L1 serves, and shifts.
#pragma once

#include "cuda/memory.cuh"

namespace rlhf::cuda {

// Storage types: kPerWord of them fit in 32 bits.
struct Float32 {
  static constexpr int kPerWord = 1;
  static __device__ __forceinline__ float read(uint32_t word, int) { return bit_cast<float>(word); }
  static __device__ __forceinline__ uint32_t write(const float* x) {
    return bit_cast<uint32_t>(*x);
  }
};

struct BFloat16 {
  static constexpr int kPerWord = 2;
  static __device__ __forceinline__ float read(uint32_t word, int half) {
    return bit_cast<float>(half ? word & 0xffff0000 : word << 16);
  }
  static __device__ __forceinline__ uint32_t write(const float* x) {
#if __CUDA_ARCH__ >= 800
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(x[1]), "f"(x[0]));
    return word;
#else
    return to_bfloat16(x[0]) | uint32_t{to_bfloat16(x[1])} << 16;
#endif
  }
};

struct Float16 {
  static constexpr int kPerWord = 2;
  static __device__ __forceinline__ float read(uint32_t word, int half) {
    return from_float16(word >> 16 * half);
  }
  static __device__ __forceinline__ uint32_t write(const float* x) {
    return to_float16(x[0]) | uint32_t{to_float16(x[1])} << 16;
  }
};

using Quad = Vector<uint32_t, 4>;

// Bytes past a 16-byte boundary.
__device__ __forceinline__ int skew(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Quad);
}

template <class Storage>
__device__ __forceinline__ const char* address_of(const void* row, int64_t column) {
  return static_cast<const char*>(row) + column * (4 / Storage::kPerWord);
}

// The part of `columns` that chunks of kWidth cover, aligned in `anchor`. It keeps a chunk's
// distance from both ends, so that no load reaches outside `columns`.
template <class Storage, int kWidth>
__device__ __forceinline__ Span chunked(const void* anchor, Span columns) {
  const int loose = skew(address_of<Storage>(anchor, columns.begin)) * Storage::kPerWord / 4;
  const int64_t begin = columns.begin + 2 * kWidth - loose;
  const int64_t size = (columns.end - kWidth - begin) & -kWidth;
  return size > 0 ? Span{begin, begin + size} : Span{columns.end, columns.end};
}

// kWidth logits. As in Fetched, `fetch` only issues the loads, and `decode` waits for them.
template <class Storage, int kWidth, bool kAnchor>
class Chunk {
 public:
  __device__ __forceinline__ void fetch(const void* row, int64_t column) {
    const char* address = address_of<Storage>(row, column);
    skew_ = kAnchor ? 0 : skew(address);
    const Quad* quads = reinterpret_cast<const Quad*>(address - skew_);
    RLHF_UNROLL
    for (int q = 0; q <= kWords / 4; ++q) {
      const Quad quad = q < kWords / 4 || skew_ != 0 ? quads[q] : Quad{};
      RLHF_UNROLL
      for (int i = 0; i < 4; ++i) words_[4 * q + i] = quad.at[i];
    }
  }

  __device__ __forceinline__ void decode(float (&x)[kWidth]) {
    // A step for each bit of the skew: an index known only at run time would leave the registers.
    if (skew_ & 8) shift<2>();
    if (skew_ & 4) shift<1>();
    if (Storage::kPerWord == 2 && skew_ & 2) {
      RLHF_UNROLL
      for (int i = 0; i < kWords; ++i) words_[i] = words_[i] >> 16 | words_[i + 1] << 16;
    }
    RLHF_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      x[i] = Storage::read(words_[i / Storage::kPerWord], i % Storage::kPerWord);
    }
  }

 private:
  static constexpr int kWords = kWidth / Storage::kPerWord;

  template <int kBy>
  __device__ __forceinline__ void shift() {
    RLHF_UNROLL
    for (int i = 0; i + kBy < kWords + 4; ++i) words_[i] = words_[i + kBy];
  }

  uint32_t words_[kWords + 4];
  int skew_;
};

// `row` must be the anchor.
template <class Storage, int kWidth>
__device__ __forceinline__ void store_chunk(void* row, int64_t column, const float (&x)[kWidth]) {
  Quad* quads = reinterpret_cast<Quad*>(const_cast<char*>(address_of<Storage>(row, column)));
  RLHF_UNROLL
  for (int q = 0; q < kWidth / Storage::kPerWord / 4; ++q) {
    Quad quad;
    RLHF_UNROLL
    for (int i = 0; i < 4; ++i) quad.at[i] = Storage::write(x + (4 * q + i) * Storage::kPerWord);
    quads[q] = quad;
  }
}

}  // namespace rlhf::cuda
