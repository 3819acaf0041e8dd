#include "cpu/flags.h"
#include "cpu/ops.h"
#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {
namespace {

// Below this, merging the lanes' moments costs more than the vectors save.
constexpr int kVectorsFrom = 32;

template <class T>
struct Entries {
  const T* x;
  const uint8_t* mask;
  int size;

  // Calls body(i, x, keep) over them, with vectors of doubles and then single ones.
  template <class Body>
  RLHF_INLINE void for_each(Body body) const {
    for_each_vector<Doubles>(size, [&](auto lanes, int i) {
      using V = decltype(lanes);
      body(i, load<V>(x + i), load_flags<V>(mask + i));
    });
  }
};

template <class T>
class Reader {
 public:
  RLHF_INLINE Entries<T> read(const WhitenArgs& args, const Tile& tile) {
    return {tile.read(args.x, x_), tile.read_mask(args.mask, mask_), tile.size};
  }

 private:
  Buffer<T> x_;
  Buffer<uint8_t> mask_;
};

// Of entries that are all unmasked. Several sums side by side, as one would wait on each addition.
template <class T>
RLHF_INLINE Moments measure_run(const T* x, int count) {
  constexpr int kChains = 4, kWidth = kLanes<Doubles>;
  ShiftedSums<Doubles> chains[kChains];
  ShiftedSums<> all{static_cast<double>(count), x[0]};
  for (auto& chain : chains) chain.shift = splat<Doubles>(all.shift);
  int i = 0;
  for (; i + kChains * kWidth <= count; i += kChains * kWidth) {
    RLHF_UNROLL
    for (int k = 0; k < kChains; ++k)
      chains[k].include(load<Doubles>(x + i + k * kWidth) - chains[k].shift);
  }
  for (; i < count; ++i) all.include(x[i] - all.shift);
  for (int k = 1; k < kChains; ++k) {
    chains[0].sum += chains[k].sum;
    chains[0].squares += chains[k].squares;
  }
  all.sum += sum_lanes(chains[0].sum);
  all.squares += sum_lanes(chains[0].squares);
  return all.moments();
}

template <class T>
Moments measure(const WhitenArgs& args, int64_t row, Span span) {
  Reader<T> reader;
  ShiftedSums<Doubles> wide;
  ShiftedSums<> narrow;
  const bool vectors = span.size() >= kVectorsFrom;
  Moments runs;
  for_each_tile(row, span, [&](const Tile& tile) {
    const Entries<T> entries = reader.read(args, tile);
    if (const Extent kept = extent_of(entries.mask, tile.size); vectors && !kept.has_holes()) {
      if (kept.count > 0) runs = runs.merge(measure_run(entries.x + kept.begin, kept.count));
      return;
    }
    entries.for_each([&](int, auto x, auto keep) {
      if constexpr (kLanes<decltype(x)> == 1) {
        narrow.add(x, keep);
      } else if (vectors) {
        wide.add(x, keep);
      } else {
        for (int j = 0; j < kLanes<Doubles>; ++j) narrow.add(x[j], keep[j]);
      }
    });
  });
  Moments moments = runs.merge(narrow.moments());
  for (int j = 0; vectors && j < kLanes<Doubles>; ++j) {
    const ShiftedSums<> lane{wide.count[j], wide.shift[j], wide.sum[j], wide.squares[j]};
    moments = moments.merge(lane.moments());
  }
  return moments;
}

template <class T>
void apply(const WhitenArgs& args, int64_t row, Span span, const Whitening<> w) {
  Reader<T> reader;
  for_each_tile(row, span, [&](const Tile& tile) {
    T* whitened = args.whitened.as<T>() + tile.first;
    reader.read(args, tile).for_each([&](int i, auto x, auto keep) {
      using V = decltype(x);
      const Whitening<V> lanes{splat<V>(w.mean), splat<V>(w.scale), splat<V>(w.new_mean)};
      store(whitened + i, lanes(x, keep));
    });
  });
}

// Each row's moments, from those of its parts.
template <class T>
const Moments* measure_rows(const WhitenArgs& args, const Tasks& tasks, Context& context) {
  Moments* moments = context.scratch<Moments>(tasks.count);
  tasks.run(context, [&](int64_t task, int64_t row, Span span) {
    moments[task] = measure<T>(args, row, span);
  });
  for (int64_t row = 0; row < args.rows.count; ++row) {
    moments[row] = merge_all(moments + row * tasks.parts, tasks.parts);
  }
  return moments;
}

template <class T>
void whiten_rows(const WhitenArgs& args, Context& context) {
  const Tasks tasks{args.rows};
  const Moments given = merge_all(args.given, args.given_count);
  const Moments* known = args.given        ? &given
                         : tasks.parts > 1 ? measure_rows<T>(args, tasks, context)
                                           : nullptr;
  tasks.run(context, [&](int64_t, int64_t row, Span span) {
    apply<T>(args, row, span, args.whitening(known ? known[row] : measure<T>(args, row, span)));
  });
}

template <class T>
void whiten_strip(const WhitenArgs& args, const Strip& strip) {
  Reader<T> reader;
  Buffer<double> count{}, shift{}, sum{}, squares{};
  const auto sums_at = [&](auto lanes, int i) {
    using V = decltype(lanes);
    return ShiftedSums<V>{load<V>(count.at + i), load<V>(shift.at + i), load<V>(sum.at + i),
                          load<V>(squares.at + i)};
  };
  for (int64_t t = 0; t < args.rows.length; ++t) {
    reader.read(args, strip.at(t)).for_each([&](int i, auto x, auto keep) {
      auto sums = sums_at(x, i);
      sums.add(x, keep);
      store(count.at + i, sums.count);
      store(shift.at + i, sums.shift);
      store(sum.at + i, sums.sum);
      store(squares.at + i, sums.squares);
    });
  }

  Buffer<double> mean, scale, new_mean;
  for (int i = 0; i < strip.width; ++i) {
    const Whitening<> w = args.whitening(sums_at(double{}, i).moments());
    mean.at[i] = w.mean;
    scale.at[i] = w.scale;
    new_mean.at[i] = w.new_mean;
  }
  for (int64_t t = 0; t < args.rows.length; ++t) {
    T* whitened = args.whitened.as<T>() + strip.at(t).first;
    reader.read(args, strip.at(t)).for_each([&](int i, auto x, auto keep) {
      using V = decltype(x);
      const Whitening<V> w{load<V>(mean.at + i), load<V>(scale.at + i), load<V>(new_mean.at + i)};
      store(whitened + i, w(x, keep));
    });
  }
}

}  // namespace

void whiten(const WhitenArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    using T = decltype(zero);
    if (args.rows.columns == 1) return whiten_rows<T>(args, context);
    for_each_strip(context, args.rows, [&](const Strip& strip) { whiten_strip<T>(args, strip); });
  });
}

void moments(const WhitenArgs& args, Moments* result, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    *result = *measure_rows<decltype(zero)>(args, Tasks{args.rows}, context);
  });
}

}  // namespace rlhf::RLHF_ISA
