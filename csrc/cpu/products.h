// Products of a few float32 rows with vectors that are read in place, in their stored type.
//
// A tile of results stays in registers. Each result is added up in an order that depends on the
// depth alone, so a row gets the same bits whatever rows are beside it.
#pragma once

#include "cpu/tile.h"

namespace rlhf::RLHF_ISA {

// Storage types, as distinct C++ types.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls body(the operand's data, as a pointer to its storage type). It must not be float64.
template <class Body>
RLHF_INLINE void with_storage(const Operand& operand, Body body) {
  if (operand.dtype == Dtype::kFloat32) return body(operand.as<float>());
  operand.dtype == Dtype::kBFloat16 ? body(operand.as<BFloat16>()) : body(operand.as<Float16>());
}

template <class V>
RLHF_INLINE V widened(const float* from) {
  return load<V>(from);
}

template <class V>
RLHF_INLINE V widened(const BFloat16* from) {
  if constexpr (kLanes<V> == 1) {
    return from_bfloat16(from->bits);
  } else {
#if defined(__AVX512F__)
    return (V)((Mask<V>)_mm512_maskz_cvtepu16_epi32(0xffff, load_bytes<__m256i>(from)) << 16);
#elif defined(__AVX2__)
    return (V)((Mask<V>)_mm256_cvtepu16_epi32(load_bytes<__m128i>(from)) << 16);
#else
    using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
    return (V)(__builtin_convertvector(load_bytes<Halves>(from), Mask<V>) << 16);
#endif
  }
}

template <class V>
RLHF_INLINE V widened(const Float16* from) {
  if constexpr (kLanes<V> == 1) {
    return from_float16(from->bits);
  } else {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, load_bytes<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load_bytes<__m128i>(from));
#else
    return V{from_float16(from[0].bits), from_float16(from[1].bits), from_float16(from[2].bits),
             from_float16(from[3].bits)};
#endif
  }
}

// A tile has up to kTileRows by kTileWidth accumulators, which leaves registers for the operands.
constexpr int kTileRows = 4;
constexpr int kTileWidth = kVectorBytes == 64 ? 6 : 3;

// Calls body(first, its count as a constant) for tiles of at most kMost that cover [0, count).
template <int kMost, class Body>
RLHF_INLINE void for_each_count(int64_t count, Body body, int64_t first = 0) {
  for (; first + kMost <= count; first += kMost) body(first, std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) for_each_count<kMost - 1>(count, body, first);
}

// Brings memory that will be needed next into the cache, a little at each step of a loop.
struct Prefetcher {
  const char* next = nullptr;
  int64_t step = 0;  // In bytes; at most two cache lines.

  RLHF_INLINE void operator()() {
    __builtin_prefetch(next, 0, 2);
    __builtin_prefetch(next + step / 2, 0, 2);
    next += step;
  }
};

struct NoPrefetcher {
  RLHF_INLINE void operator()() {}
};

using FourFloats = float __attribute__((vector_size(16)));

// Within each four lanes: lanes kFirst and kFirst + 2 of `a`, and then those of `b`.
template <int kFirst, int... kLane>
RLHF_INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  constexpr int kAll = kLanes<Floats>;
#ifdef __clang__
  return __builtin_shufflevector(
      a, b, (kLane / 4 * 4 + kLane % 2 * 2 + kLane / 2 % 2 * kAll + kFirst)...);
#else
  return __builtin_shuffle(
      a, b, Mask<Floats>{(kLane / 4 * 4 + kLane % 2 * 2 + kLane / 2 % 2 * kAll + kFirst)...});
#endif
}

// The sums of the lanes of four vectors, for less than half the work of taking each alone.
RLHF_INLINE FourFloats four_sums(const Floats* x) {
  const auto add_pairs = [](Floats a, Floats b) {
    constexpr auto kOrder = std::make_integer_sequence<int, kLanes<Floats>>{};
    return alternate<0>(a, b, kOrder) + alternate<1>(a, b, kOrder);
  };
  struct Quarters {
    FourFloats at[kLanes<Floats> / 4];
  };
  const auto parts = bit_cast<Quarters>(add_pairs(add_pairs(x[0], x[1]), add_pairs(x[2], x[3])));
  FourFloats sums = parts.at[0];
  RLHF_UNROLL
  for (int i = 1; i < kLanes<Floats> / 4; ++i) sums += parts.at[i];
  return sums;
}

// Rows of float32, `stride` apart.
template <class T>
struct Strided {
  T* data;
  int64_t stride;

  RLHF_INLINE T* operator[](int64_t row) const { return data + row * stride; }
  RLHF_INLINE Strided from(int64_t row, int64_t column = 0) const {
    return {data + row * stride + column, stride};
  }
};

template <int kRows, int kColumns, class Stored, class Ahead>
RLHF_INLINE void dot_tile(Strided<float> out, Strided<const float> rows,
                          const Stored* const* vectors, int64_t depth, Ahead& ahead) {
  constexpr int kSums = (kRows * kColumns + 3) / 4 * 4;
  Floats sums[kSums] = {};
  int64_t k = 0;
  for (; k + kLanes<Floats> <= depth; k += kLanes<Floats>) {
    Floats loaded[kColumns];
    RLHF_UNROLL
    for (int j = 0; j < kColumns; ++j) loaded[j] = widened<Floats>(vectors[j] + k);
    RLHF_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Floats x = opaque(load<Floats>(rows[i] + k));  // Or GCC loads it for each product.
      RLHF_UNROLL
      for (int j = 0; j < kColumns; ++j) sums[i * kColumns + j] += x * loaded[j];
    }
    ahead();
  }
  float totals[kSums];
  RLHF_UNROLL
  for (int i = 0; i < kSums; i += 4) {
    const FourFloats four = four_sums(sums + i);
    memcpy(totals + i, &four, sizeof(four));
  }
  RLHF_UNROLL
  for (int i = 0; i < kRows; ++i) memcpy(out[i], totals + i * kColumns, kColumns * sizeof(float));
  for (; k < depth; ++k) {
    for (int i = 0; i < kRows * kColumns; ++i) {
      out[i / kColumns][i % kColumns] +=
          rows[i / kColumns][k] * widened<float>(vectors[i % kColumns] + k);
    }
  }
}

// out[i][j] = rows[i] . vectors[j], over `depth` elements.
template <class Stored, class Ahead>
__attribute__((flatten, noinline)) void dots(Strided<float> out, Strided<const float> rows,
                                             int64_t row_count, const Stored* const* vectors,
                                             int count, int64_t depth, Ahead ahead) {
  for_each_count<kTileRows>(row_count, [&](int64_t i, auto height) {
    for_each_count<kTileWidth>(count, [&](int64_t j, auto width) {
      dot_tile<height, width>(out.from(i, j), rows.from(i), vectors + j, depth, ahead);
    });
  });
}

// `read(k, loaded)` gives the tile's columns of vector k.
template <int kRows, int kColumns, class V, class Read>
RLHF_INLINE void mix_tile(Strided<float> out, Strided<const float> factors, int count, Read read) {
  V sums[kRows][kColumns];
  RLHF_UNROLL
  for (int i = 0; i < kRows * kColumns; ++i) {
    sums[i / kColumns][i % kColumns] = load<V>(out[i / kColumns] + i % kColumns * kLanes<V>);
  }
  for (int k = 0; k < count; ++k) {
    V loaded[kColumns];
    read(k, loaded);
    RLHF_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const V factor = factors[i][k] - V{};
      RLHF_UNROLL
      for (int j = 0; j < kColumns; ++j) sums[i][j] += factor * loaded[j];
    }
  }
  RLHF_UNROLL
  for (int i = 0; i < kRows * kColumns; ++i) {
    store(out[i / kColumns] + i % kColumns * kLanes<V>, sums[i / kColumns][i % kColumns]);
  }
}

// The most vectors that `mix` takes.
constexpr int kMostMixed = 48;

// The part of `mix` for one tile's width of columns. The first tile of rows leaves the vectors in a
// small buffer for the others: where they lie, they may all fall in one set of the cache.
template <int kColumns, class V, class Stored>
RLHF_INLINE void mix_columns(Strided<float> out, Strided<const float> factors, int64_t row_count,
                             const Stored* const* vectors, int count, int64_t column,
                             Prefetcher ahead) {
  V packed[kMostMixed][kColumns];
  const auto from_memory = [&](int k, V(&loaded)[kColumns]) {
    const Stored* from = vectors[k] + column;
    RLHF_UNROLL
    for (int j = 0; j < kColumns; ++j) packed[k][j] = loaded[j] = widened<V>(from + j * kLanes<V>);
    ahead();
  };
  const auto from_buffer = [&](int k, V(&loaded)[kColumns]) {
    RLHF_UNROLL
    for (int j = 0; j < kColumns; ++j) loaded[j] = packed[k][j];
    ahead();
  };
  for_each_count<kTileRows>(row_count, [&](int64_t i, auto height) {
    const auto tile = [&](auto read) {
      mix_tile<height, kColumns, V>(out.from(i, column), factors.from(i), count, read);
    };
    i == 0 ? tile(from_memory) : tile(from_buffer);
  });
}

// out[i] += the sum over k of factors[i][k] * vectors[k], over `width` elements. Meanwhile it
// prefetches what lies `distance` elements past the vectors.
template <class Stored>
__attribute__((flatten, noinline)) void mix(Strided<float> out, Strided<const float> factors,
                                            int64_t row_count, const Stored* const* vectors,
                                            int count, int64_t width, int64_t distance) {
  const int64_t whole = width / kLanes<Floats>;
  for_each_count<kTileWidth>(whole, [&](int64_t j, auto columns) {
    // It goes along one vector after the other, as memory is fastest that way.
    const int64_t column = j * kLanes<Floats>, done = column * count;
    const Stored* next = vectors[done / width] + done % width + distance;
    const int64_t step =
        ceil_div(columns * kLanes<Floats> * sizeof(Stored), ceil_div(row_count, kTileRows));
    mix_columns<columns, Floats>(out, factors, row_count, vectors, count, column,
                                 {reinterpret_cast<const char*>(next), step});
  });
  for (int64_t j = whole * kLanes<Floats>; j < width; ++j) {
    mix_columns<1, float>(out, factors, row_count, vectors, count, j, {});
  }
}

}  // namespace rlhf::RLHF_ISA
