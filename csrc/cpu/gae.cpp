// gae, tile by tile from a row's end. A tile with holes takes the general scan. Any other is one
// run of tokens with the same decay at each, which needs a fraction of the arithmetic.
#include <bit>

#include "cpu/flags.h"
#include "cpu/ops.h"
#include "cpu/scan.h"

namespace rlhf::RLHF_ISA {
namespace {

// y[t] = x[t] + decay * y[t + 1], given the vectors of x from the last to the first.
//
// Each stage doubles the window that a lane has summed, taking lanes from the vector that came
// before. Once the window is a vector wide, what lies beyond it is the same lane of the last y.
template <class V>
class DiscountedSums {
 public:
  explicit RLHF_INLINE DiscountedSums(double decay) {
    RLHF_UNROLL
    for (V& power : powers_) {
      power = splat<V>(decay);
      decay *= decay;
    }
  }

  template <int kStage = 0>
  RLHF_INLINE V next(V x) {
    if constexpr (kStage == kStages) {
      return later_[kStage] = x + powers_[kStage] * later_[kStage];
    } else {
      const V shifted = shift_down<1 << kStage>(x, std::exchange(later_[kStage], x));
      return next<kStage + 1>(x + powers_[kStage] * shifted);
    }
  }

 private:
  static constexpr int kStages = std::countr_zero(unsigned{kLanes<V>});
  V powers_[kStages + 1];
  V later_[kStages + 1] = {};
};

// One tile's arrays, or those of its tokens from some place on.
template <class T>
struct Tokens {
  const T* rewards;
  const T* values;
  Results<T> results;

  RLHF_INLINE Tokens from(int i) const { return {rewards + i, values + i, results.from(i)}; }

  template <class V>
  RLHF_INLINE auto step(int i, Mask<V> keep) const {
    return Step<Episodes::kOnePerRow, V>::of(load<V>(rewards + i), load<V>(values + i), keep);
  }
};

// Scans `size` unmasked tokens, and zeroes the results from there to `room`.
template <class V, class T>
RLHF_INLINE double scan_run(const Tokens<T> run, int size, int room, const Discounts discounts,
                            double carry) {
  constexpr int kWidth = kLanes<V>;
  const int padded = (size + kWidth - 1) / kWidth * kWidth;
  if (padded <= room) {
    run.results.clear(padded, room);
  } else {
    run.results.clear(size, room);
    while (size % kWidth != 0) {
      const auto step = run.template step<double>(--size, true);
      run.results.set(size, step, carry);
      carry = step.map(discounts)(carry);
    }
    if (size == 0) return carry;
  }

  DiscountedSums<V> sums(discounts.decay);
  V advantages;
  const auto finish = [&](int i, V deltas, V values) {
    advantages = sums.next(deltas);
    store(run.results.advantages + i, advantages);
    store(run.results.returns + i, advantages + values);
  };

  // The last token's next value is inside the carry, and cancels against its own in float64.
  int i = (size - 1) / kWidth * kWidth;
  const V lane = lane_numbers<V>(), last = splat<V>(size - 1 - i);
  const V at_last = splat<V>(run.template step<double>(size - 1, true).advantage(carry));
  const V values = lane <= last ? load<V>(run.values + i) : V{};
  const V deltas =
      td_error(load<V>(run.rewards + i), values, shift_down<1>(values, V{}), discounts);
  finish(i, lane < last ? deltas : lane == last ? at_last : V{}, values);
  while (i > 0) {
    i -= kWidth;
    const V own = load<V>(run.values + i), next = load<V>(run.values + i + 1);
    finish(i, td_error(load<V>(run.rewards + i), own, next, discounts), own);
  }
  return discounts.carry(double{run.values[0]}, double{advantages[0]});
}

// Scans `size` tokens, of which at least one is kept.
template <class T>
RLHF_INLINE double scan_kept(const Tokens<T> tokens, const uint8_t* mask, const Extent kept,
                             int size, const Discounts discounts, double carry) {
  if (kept.has_holes()) {
    const auto step_at = [=](auto lanes, int i) {
      using V = decltype(lanes);
      return tokens.template step<V>(i, load_flags<V>(mask + i));
    };
    return scan_tile(size, step_at, discounts, carry, tokens.results);
  }
  tokens.results.clear(0, kept.begin);
  return with_scan_vector<T>(discounts, [&](auto lanes) {
    return scan_run<decltype(lanes)>(tokens.from(kept.begin), kept.count, size - kept.begin,
                                     discounts, carry);
  });
}

template <class T>
class ResponseScanner {
 public:
  RLHF_INLINE double scan(const ScanArgs& args, const Tile& tile, const Discounts& discounts,
                          double carry) {
    const uint8_t* mask = tile.read_mask(args.mask, mask_);
    const Extent kept = args.mask ? extent_of(mask, tile.size) : Extent{0, tile.size, tile.size};
    if (kept.count > 0) return scan_kept(read(args, tile), mask, kept, tile.size, discounts, carry);
    results_.of(args, tile).clear(0, tile.size);
    return carry;
  }

  // Whole rows that fit in one tile together: they are read, and their discounts set up, once.
  __attribute__((flatten)) void scan(const ScanArgs& args, int64_t first_row, int count) {
    const int length = args.rows.length;
    const Tile tile{0, first_row * length, count * length};
    const uint8_t* mask = tile.read_mask(args.mask, mask_);
    const Tokens<T> tokens = read(args, tile);
    const Discounts discounts = args.discounts(0);
    const bool bootstraps = static_cast<bool>(args.final_values);
    for (int row = count - 1; row >= 0; --row) {
      const int i = row * length;
      const Extent kept = extent_of(mask + i, length);
      if (kept.count == 0) {
        tokens.results.clear(i, i + length);
      } else {
        const double carry = bootstraps ? args.last_carry(first_row + row) : 0;
        scan_kept(tokens.from(i), mask + i, kept, length, discounts, carry);
      }
    }
  }

 private:
  RLHF_INLINE Tokens<T> read(const ScanArgs& args, const Tile& tile) {
    return {tile.read(args.rewards, rewards_), tile.read(args.values, values_),
            results_.of(args, tile)};
  }

  Buffer<T> rewards_, values_;
  Buffer<uint8_t> mask_;
  ResultBuffers<T> results_;
};

template <class T>
void scan_responses(const ScanArgs& args, Context& context) {
  const Rows& rows = args.rows;
  const bool adjoin = !rows.offsets && !(args.rewards.gap | args.values.gap | args.mask.gap);
  if (!adjoin || args.lams || rows.length > kTile / 2)
    return scan_rows<ResponseScanner<T>>(args, context);
  in_parallel(context, rows.count, rows.length, [&](int64_t begin, int64_t end) {
    ResponseScanner<T> scanner;
    const int each = kTile / rows.length;
    for (; end > begin; end -= each) {
      const int count = lesser(each, end - begin);
      scanner.scan(args, end - count, count);
    }
  });
}

}  // namespace

void gae(const ScanArgs& args, Context& context) {
  with_compute_type(args.compute,
                    [&](auto zero) { scan_responses<decltype(zero)>(args, context); });
}

}  // namespace rlhf::RLHF_ISA
