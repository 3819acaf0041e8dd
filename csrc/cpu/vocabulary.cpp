// Formulas over the vocabulary. A tile is read from memory once, for its maximum, and then from L1.
#include "cpu/ops.h"
#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {
namespace {

// With this many rows there is work for every thread without splitting any.
constexpr int64_t kPlentyOfRows = 256;
constexpr int kPrefetchTiles = 2;

Tasks divide(const Rows& rows) { return rows.count < kPlentyOfRows ? Tasks{rows} : Tasks{rows, 1}; }

// The tiles of one row's logits, capped and in the compute type.
template <class T, class F>
class Reader {
 public:
  using V = Vector<T>;

  RLHF_INLINE Reader(const VocabularyArgs& args, int64_t row) {
    for (int k = 0; k < F::kInputs; ++k) {
      rows_[k] = args.logits[k].row(row);
      tanh_scales_[k] = args.cap_of(k);
    }
  }

  // The padding reads as -infinity.
  RLHF_INLINE void read(const Tile& tile) {
    for (int k = 0; k < F::kInputs; ++k) {
      const int bytes = size_of(rows_[k].dtype);
      ahead_[k] = rows_[k].template as<char>() + (tile.first + kPrefetchTiles * kTile) * bytes;
      T* copy = buffers_[k].at;
      tiles_[k] = tile.read(rows_[k], buffers_[k]);
      if (tile.padded != tile.size) store(copy + tile.size, splat<V>(-INFINITY));
      if (tanh_scales_[k] == 0) continue;
      for (int i = 0; i < tile.padded; i += kLanes<V>) {
        store(copy + i, capped(load<V>(tiles_[k] + i), splat<V>(tanh_scales_[k])));
      }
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
  double tanh_scales_[F::kInputs];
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
  const auto constants = F::template constants<V>(args, row);
  const auto wide = F::template constants<double>(args, row);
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
    if (__builtin_expect(larger, false)) {
      F::kHoldsLargest ? total.take(seen, wide) : total.raise(seen, wide);
    }

    Partial<F, V> lanes{};
    for (int k = 0; k < F::kInputs; ++k) lanes.max[k] = splat<V>(total.max[k]);
    if (F::kHoldsLargest && larger) {
      // The new maximum stays out of the sums. Each further logit that equals it adds e^0.
      V ties{};
      reader.for_each(tile, [&](int, V(&x)[F::kInputs]) {
        const Mask<V> largest = x[0] == lanes.max[0];
        ties += indicator<V>(largest);
        x[0] = largest ? splat<V>(-INFINITY) : x[0];
        lanes.add(x, constants);
      });
      total.sums[0] += sum_lanes(ties) - 1;
    } else {
      reader.for_each(tile, [&](int, const V(&x)[F::kInputs]) { lanes.add(x, constants); });
    }
    for (int i = 0; i < F::kSums; ++i) total.sums[i] += sum_lanes(lanes.sums[i]);
  });
  return total;
}

template <class T, class F>
void forward(const VocabularyArgs& args, Context& context) {
  using Sums = Partial<F, double>;
  const Tasks tasks = args.reads_rows ? divide(args.rows) : Tasks{args.rows, 1};
  Sums* parts = tasks.parts > 1 ? context.scratch<Sums>(tasks.count) : nullptr;
  const auto finish = [&](int64_t row, const Sums& all) {
    F::template finish<T, false>(args, row, all, Solo{});
  };
  tasks.run(context, [&](int64_t task, int64_t row, Span span) {
    const Span columns = args.reads_rows ? args.columns(row, span) : Span{};
    if (!args.kept(row)) {
      if (task % tasks.parts == 0) F::finish_masked(args, row, Solo{});
    } else if (const Sums sums = accumulate<T, F>(args, row, columns); parts) {
      parts[task] = sums;
    } else {
      finish(row, sums);
    }
  });
  for (int64_t row = 0; parts && row < args.rows.count; ++row) {
    if (!args.kept(row)) continue;
    Sums* own = parts + row * tasks.parts;
    const auto constants = F::template constants<double>(args, row);
    for (int64_t part = 1; part < tasks.parts; ++part) own->absorb(own[part], constants);
    finish(row, *own);
  }
}

template <class T, class F>
__attribute__((flatten)) void differentiate(const VocabularyArgs& args, int64_t row, Span span) {
  using V = Vector<T>;
  const typename F::Upstream upstream(args, row);
  const Span columns = args.columns(row, span);
  if (args.kept(row) && upstream.reaches_all) {
    Reader<T, F> reader(args, row);
    Buffer<T> buffer;
    const typename F::template Gradient<V> gradient(args, row, upstream);
    for_each_tile<kLanes<V>>(0, columns, [&](const Tile& tile) {
      const Tile out{0, row * args.rows.length + tile.first, tile.size, tile.padded};
      T* to = out.target(args.gradient, buffer);
      reader.read(tile);
      if (args.tanh_scale == 0) {
        reader.for_each(tile, [&](int i, const auto& x) { store(to + i, gradient(x)); });
      } else {
        reader.for_each(
            tile, [&](int i, const auto& x) { store(to + i, gradient(x) * cap_derivative(x[0])); });
      }
      out.commit(args.gradient, buffer);
    });
  } else {
    const int bytes = size_of(args.gradient.dtype);
    memset(args.gradient.as<char>() + span.begin * bytes, 0, span.size() * bytes);
  }
  if (args.kept(row) && upstream.any) F::correct_named(args, row, columns, Solo{});
}

// Calls body(formula, a zero of the compute type).
template <bool kBackward, class Body>
void dispatch(const VocabularyArgs& args, Body body) {
  with_compute_type(args.compute, [&](auto zero) {
    with_formula<kBackward>(args.formula, [&](auto formula) { body(formula, zero); });
  });
}

}  // namespace

void vocabulary(const VocabularyArgs& args, Context& context) {
  dispatch<false>(args,
                  [&](auto f, auto zero) { forward<decltype(zero), decltype(f)>(args, context); });
}

void vocabulary_backward(const VocabularyArgs& args, Context& context) {
  dispatch<true>(args, [&](auto f, auto zero) {
    divide(args.rows).run(context, [&](int64_t, int64_t row, Span span) {
      differentiate<decltype(zero), decltype(f)>(args, row, span);
    });
  });
}

}  // namespace rlhf::RLHF_ISA
