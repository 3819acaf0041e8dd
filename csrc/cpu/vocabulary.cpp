// token_logprobs and exact_kl. A tile is read from memory once, for its maximum, and then from L1.
#include "cpu/ops.h"
#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {
namespace {

// With this many rows there is work for every thread without splitting any.
constexpr int64_t kPlentyOfRows = 256;
constexpr int kPrefetchTiles = 2;

Tasks divide(const Rows& rows) { return rows.count < kPlentyOfRows ? Tasks{rows} : Tasks{rows, 1}; }

// The tiles of one row's logits, in the compute type.
template <class T, class F>
class Reader {
 public:
  using V = Vector<T>;

  RLHF_INLINE Reader(const VocabularyArgs& args, int64_t row) : token_(args.token(row)) {
    for (int k = 0; k < F::kInputs; ++k) rows_[k] = args.logits[k].row(row);
  }

  // Where the token is in this tile, or -1.
  RLHF_INLINE int token_in(const Tile& tile) const {
    const int64_t i = token_ - tile.first;
    return F::kHasToken && i >= 0 && i < tile.size ? i : -1;
  }

  // The padding and the token read as -infinity.
  RLHF_INLINE void read(const Tile& tile) {
    const int token = token_in(tile);
    for (int k = 0; k < F::kInputs; ++k) {
      const int bytes = size_of(rows_[k].dtype);
      ahead_[k] = rows_[k].template as<char>() + (tile.first + kPrefetchTiles * kTile) * bytes;
      if (token < 0 && tile.padded == tile.size) {
        tiles_[k] = tile.read(rows_[k], buffers_[k]);
        continue;
      }
      T* copy = buffers_[k].at;
      convert(rows_[k], tile.first, tile.size, copy);
      store(copy + tile.size, splat<V>(-INFINITY));
      if (token >= 0) copy[token] = -INFINITY;
      tiles_[k] = copy;
    }
  }

  RLHF_INLINE T max(int k, const Tile& tile) const {
    // Two chains, as one would wait on each maximum.
    V even = splat<V>(-INFINITY), odd = even;
    int i = 0;
    for (; i + 2 * kLanes<V> <= tile.padded; i += 2 * kLanes<V>) {
      even = at_least(even, load<V>(tiles_[k] + i));
      odd = at_least(odd, load<V>(tiles_[k] + i + kLanes<V>));
    }
    if (i < tile.padded) even = at_least(even, load<V>(tiles_[k] + i));
    return max_lanes(at_least(even, odd));
  }

  // Calls body(i, x) for each vector, and keeps memory busy meanwhile.
  template <class Body>
  RLHF_INLINE void for_each(const Tile& tile, Body body) const {
    for (int i = 0, end = tile.padded; i < end; i += kLanes<V>) {
      V x[F::kInputs];
      RLHF_UNROLL
      for (int k = 0; k < F::kInputs; ++k) {
        x[k] = load<V>(tiles_[k] + i);
        __builtin_prefetch(ahead_[k] + i * sizeof(T));
      }
      body(i, x);
    }
  }

 private:
  const int64_t token_;
  Operand rows_[F::kInputs];
  const T* tiles_[F::kInputs];
  const char* ahead_[F::kInputs];
  Buffer<T> buffers_[F::kInputs];
};

template <class T, class F>
__attribute__((flatten)) Partial<F, double> accumulate(const VocabularyArgs& args, int64_t row,
                                                       Span columns) {
  using V = Vector<T>;
  Reader<T, F> reader(args, row);
  const V scale = splat<V>(args.scale);
  auto total = Partial<F, double>::template empty<T>();
  for_each_tile<kLanes<V>>(0, columns, [&](const Tile& tile) {
    reader.read(tile);
    double seen[F::kInputs];
    bool larger = false;
    for (int k = 0; k < F::kInputs; ++k) {
      seen[k] = reader.max(k, tile);
      larger |= seen[k] > total.max[k];
    }
    // As a branch, this also lets the exponentials start before the maximum is known.
    if (__builtin_expect(larger, false)) total.raise(seen, args.scale);

    Partial<F, V> lanes{};
    for (int k = 0; k < F::kInputs; ++k) lanes.max[k] = splat<V>(total.max[k]);
    reader.for_each(tile, [&](int, const V(&x)[F::kInputs]) { lanes.add(x, scale); });
    for (int i = 0; i < F::kSums; ++i) total.sums[i] += sum_lanes(lanes.sums[i]);
  });
  return total;
}

template <class T, class F>
void forward(const VocabularyArgs& args, Context& context) {
  using Sums = Partial<F, double>;
  const Tasks tasks = divide(args.rows);
  Sums* parts = tasks.parts > 1 ? context.scratch<Sums>(tasks.count) : nullptr;
  tasks.run(context, [&](int64_t task, int64_t row, Span span) {
    if (!args.kept(row)) {
      if (task % tasks.parts == 0) args.finish_masked(row);
    } else if (const Sums sums = accumulate<T, F>(args, row, args.columns(row, span)); parts) {
      parts[task] = sums;
    } else {
      F::finish(args, row, sums);
    }
  });
  for (int64_t row = 0; parts && row < args.rows.count; ++row) {
    if (!args.kept(row)) continue;
    Sums* own = parts + row * tasks.parts;
    for (int64_t part = 1; part < tasks.parts; ++part) own->absorb(own[part], args.scale);
    F::finish(args, row, *own);
  }
}

template <class T, class F>
__attribute__((flatten)) void differentiate(const VocabularyArgs& args, int64_t row, Span span) {
  using V = Vector<T>;
  if (!args.kept(row)) {
    const int bytes = size_of(args.gradient.dtype);
    memset(args.gradient.as<char>() + span.begin * bytes, 0, span.size() * bytes);
    return;
  }
  Reader<T, F> reader(args, row);
  Buffer<T> buffer;
  const typename F::template Gradient<V> gradient(args, row);
  for_each_tile<kLanes<V>>(0, args.columns(row, span), [&](const Tile& tile) {
    const Tile out{0, row * args.rows.length + tile.first, tile.size, tile.padded};
    T* to = out.target(args.gradient, buffer);
    reader.read(tile);
    reader.for_each(tile, [&](int i, const V(&x)[F::kInputs]) { store(to + i, gradient(x)); });
    if constexpr (F::kHasToken) {
      if (const int token = reader.token_in(tile); token >= 0) to[token] = gradient.at_token;
    }
    out.commit(args.gradient, buffer);
  });
}

// Calls body(formula, a zero of the compute type).
template <class Body>
void dispatch(const VocabularyArgs& args, Body body) {
  with_compute_type(args.compute, [&](auto zero) {
    args.tokens ? body(TokenLogprobs{}, zero) : body(ExactKl{}, zero);
  });
}

}  // namespace

void vocabulary(const VocabularyArgs& args, Context& context) {
  dispatch(args, [&](auto f, auto zero) { forward<decltype(zero), decltype(f)>(args, context); });
}

void vocabulary_backward(const VocabularyArgs& args, Context& context) {
  dispatch(args, [&](auto f, auto zero) {
    divide(args.rows).run(context, [&](int64_t, int64_t row, Span span) {
      differentiate<decltype(zero), decltype(f)>(args, row, span);
    });
  });
}

}  // namespace rlhf::RLHF_ISA
