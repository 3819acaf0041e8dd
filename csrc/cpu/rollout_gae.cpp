#include "cpu/ops.h"
#include "cpu/scan.h"

namespace rlhf::RLHF_ISA {
namespace {

template <class T>
class RolloutScanner {
 public:
  // Time is the last axis.
  RLHF_INLINE double scan(const ScanArgs& args, const Tile& tile, const Discounts& discounts,
                          double carry) {
    const auto step_at = steps(args, tile, tile.read(args.next_values, next_values_), discounts);
    return scan_tile(tile.size, step_at, discounts, carry, results_.of(args, tile));
  }

  // Time is an earlier axis, so the lanes are independent.
  template <class V>
  RLHF_INLINE void scan(const ScanArgs& args, const Strip& strip) {
    // Each step is told its next value. In the carry, values would cancel too coarsely for floats.
    const Discounts discounts = args.discounts(0);
    Buffer<Lane<V>> later{};
    for (int64_t t = args.rows.length - 1; t >= 0; --t) {
      const Tile tile = strip.at(t);
      const T* next_values =
          args.next_values ? tile.read(args.next_values, next_values_)
          : t + 1 < args.rows.length
              ? strip.at(t + 1).read(args.values, next_values_)
              : Tile{0, strip.first_sequence, strip.width}.read(args.final_values, next_values_);
      const auto step_at = steps(args, tile, next_values, discounts);
      const Results<T> results = results_.of(args, tile);
      for_each_vector<V>(tile.size, [&](auto lanes, int i) {
        using W = decltype(lanes);
        const auto step = step_at(lanes, i);
        const W carry = splat<W>(discounts.decay) * load<W>(later.at + i);
        results.set(i, step, carry);
        store(later.at + i, step.advantage(carry));
      });
    }
  }

 private:
  RLHF_INLINE auto steps(const ScanArgs& args, const Tile& tile, const T* next_values,
                         const Discounts discounts) {
    const T* rewards = tile.read(args.rewards, rewards_);
    const T* values = tile.read(args.values, values_);
    const uint8_t* terminated = tile.read(args.terminated, terminated_);
    const uint8_t* truncated = tile.read(args.truncated, truncated_);
    return [=](auto lanes, int i) {
      using V = decltype(lanes);
      return Step<Episodes::kMany, V>::of(load<V>(rewards + i), load<V>(values + i),
                                          load<V>(next_values + i), load_flags<V>(terminated + i),
                                          load_flags<V>(truncated + i), discounts);
    };
  }

  Buffer<T> rewards_, values_, next_values_;
  Buffer<uint8_t> terminated_, truncated_;
  ResultBuffers<T> results_;
};

}  // namespace

void rollout_gae(const ScanArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    using T = decltype(zero);
    using Scanner = RolloutScanner<T>;
    if (args.rows.columns == 1) return scan_rows<Scanner>(args, context);
    for_each_strip(context, args.rows, [&](const Strip& strip) {
      Scanner scanner;
      with_scan_vector<T>(args.discounts(0),
                          [&](auto lanes) { scanner.template scan<decltype(lanes)>(args, strip); });
    });
  });
}

}  // namespace rlhf::RLHF_ISA
