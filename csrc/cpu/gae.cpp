#include "cpu/ops.h"
#include "cpu/scan.h"

namespace rlhf::RLHF_ISA {
namespace {

// Below this, looking for holes costs more than it saves.
constexpr int kSurveyFrom = 64;

struct Survey {
  bool all;
  bool none;
};

RLHF_INLINE Survey survey(const uint8_t* mask, int size) {
  uint8_t lowest = 0xff;
  uint8_t highest = 0;
  for (int i = 0; i < size; ++i) {
    lowest = mask[i] < lowest ? mask[i] : lowest;
    highest |= mask[i];
  }
  return {lowest != 0, highest == 0};
}

template <class T>
class ResponseScanner {
 public:
  RLHF_INLINE double scan(const ScanArgs& args, const Tile& tile, const Discounts& discounts,
                          double carry) {
    const Results<T> results = results_.of(args, tile);
    const uint8_t* mask = tile.read_mask(args.mask, mask_);
    const Survey unmasked =
        args.mask && tile.size >= kSurveyFrom ? survey(mask, tile.size) : Survey{!args.mask, false};
    if (unmasked.none) {
      memset(results.advantages, 0, tile.size * sizeof(T));
      memset(results.returns, 0, tile.size * sizeof(T));
      return carry;
    }

    const T* rewards = tile.read(args.rewards, rewards_);
    const T* values = tile.read(args.values, values_);
    const auto scan_with = [&](auto keep_at) {
      const auto step_at = [=](auto lanes, int i) {
        using V = decltype(lanes);
        return Step<Episodes::kOnePerRow, V>::of(load<V>(rewards + i), load<V>(values + i),
                                                 keep_at(lanes, i));
      };
      return scan_tile(tile.size, step_at, discounts, carry, results);
    };
    // With no holes the selections fold away, and the powers of the decay leave the loop.
    if (unmasked.all) return scan_with([](auto lanes, int) { return lanes == lanes; });
    return scan_with([=](auto lanes, int i) { return load_flags<decltype(lanes)>(mask + i); });
  }

 private:
  Buffer<T> rewards_, values_;
  Buffer<uint8_t> mask_;
  ResultBuffers<T> results_;
};

}  // namespace

void gae(const ScanArgs& args, Context& context) {
  with_compute_type(args.compute,
                    [&](auto zero) { scan_rows<ResponseScanner<decltype(zero)>>(args, context); });
}

}  // namespace rlhf::RLHF_ISA
