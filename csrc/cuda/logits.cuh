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
  static constexpr uint32_t kMinusInfinity = 0xff800000;
  static __device__ __forceinline__ float read(uint32_t word, int) { return bit_cast<float>(word); }
  static __device__ __forceinline__ uint32_t write(const float* x) {
    return bit_cast<uint32_t>(*x);
  }
};

struct BFloat16 {
  static constexpr int kPerWord = 2;
  static constexpr uint32_t kMinusInfinity = 0xff80ff80;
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
  static constexpr uint32_t kMinusInfinity = 0xfc00fc00;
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

// A thread's chunks of one tensor: kBatch of kWidth logits at a time, `stride` columns apart.
// As in Fetched, `fetch` only issues the loads, and `decode` waits for them.
template <class Storage, int kBatch, int kWidth, bool kAnchor>
class Chunks {
 public:
  __device__ __forceinline__ Chunks(const void* row, int64_t column, int stride)
      : skew_(kAnchor ? 0 : skew(address_of<Storage>(row, column))),
        stride_(stride / kWidth * kQuads),
        next_(reinterpret_cast<const Quad*>(address_of<Storage>(row, column) - skew_)) {}

  // Takes the next batch. Its chunks from `count` on lie past the end, and read as -infinity.
  __device__ __forceinline__ void fetch(int count, bool prefetching) {
    RLHF_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      RLHF_UNROLL
      for (int q = 0; q <= kQuads; ++q) {
        constexpr uint32_t kNone = Storage::kMinusInfinity;
        const bool wanted = j < count && (q < kQuads || skew_ != 0);
        const Quad quad = wanted ? next_[j * stride_ + q] : Quad{kNone, kNone, kNone, kNone};
        RLHF_UNROLL
        for (int i = 0; i < 4; ++i) words_[j][4 * q + i] = quad.at[i];
      }
    }
    RLHF_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      if (prefetching) prefetch(next_ + (kBatchesAhead * kBatch + j) * stride_);
    }
    next_ += kBatch * stride_;
  }

  __device__ __forceinline__ void decode(float (&x)[kBatch][kWidth]) {
    if (skew_ != 0) {
      RLHF_UNROLL
      for (auto& words : words_) align(words);
    }
    RLHF_UNROLL
    for (int i = 0; i < kBatch * kWidth; ++i) {
      const int j = i / kWidth, at = i % kWidth;
      x[j][at] = Storage::read(words_[j][at / Storage::kPerWord], at % Storage::kPerWord);
    }
  }

 private:
  static constexpr int kWords = kWidth / Storage::kPerWord;
  static constexpr int kQuads = kWords / 4;

  // A step for each bit of the skew: an index known only at run time would leave the registers.
  __device__ __forceinline__ void align(uint32_t (&words)[kWords + 4]) const {
    RLHF_UNROLL
    for (int by = 2; by > 0; --by) {
      RLHF_UNROLL
      for (int i = 0; i < kWords + by; ++i) words[i] = skew_ & 4 * by ? words[i + by] : words[i];
    }
    if (Storage::kPerWord == 2 && skew_ & 2) {
      RLHF_UNROLL
      for (int i = 0; i < kWords; ++i) words[i] = words[i] >> 16 | words[i + 1] << 16;
    }
  }

  const int skew_;
  const int stride_;  // In quads.
  const Quad* next_;
  uint32_t words_[kBatch][kWords + 4];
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
