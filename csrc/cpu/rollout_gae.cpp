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
    return scan_tile(tile.size, steps(args, tile, discounts), discounts, carry,
                     results_.of(args, tile));
  }

  // Time is an earlier axis, so the lanes are independent.
  void scan(const ScanArgs& args, const Strip& strip) {
    const Discounts discounts = args.discounts(0);
    Buffer<double> carries;
    for (int i = 0; i < strip.width; ++i) carries.at[i] = args.last_carry(strip.first_sequence + i);
    for (int64_t t = args.rows.length - 1; t >= 0; --t) {
      const Tile tile = strip.at(t);
      const auto step_at = steps(args, tile, discounts);
      const Results<T> results = results_.of(args, tile);
      for_each_double(tile.size, [&](auto lanes, int i) {
        const auto carry = load<decltype(lanes)>(carries.at + i);
        const auto step = step_at(lanes, i);
        results.set(i, step, carry);
        store(carries.at + i, step.map(discounts)(carry));
      });
    }
  }

 private:
  RLHF_INLINE auto steps(const ScanArgs& args, const Tile& tile, const Discounts discounts) {
    const T* rewards = tile.read(args.rewards, rewards_);
    const T* values = tile.read(args.values, values_);
    const T* next_values = tile.read(args.next_values, next_values_);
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
    using Scanner = RolloutScanner<decltype(zero)>;
    if (args.rows.columns == 1) return scan_rows<Scanner>(args, context);
    for_each_strip(context, args.rows, [&](const Strip& strip) {
      Scanner scanner;
      scanner.scan(args, strip);
    });
  });
}

}  // namespace rlhf::RLHF_ISA
