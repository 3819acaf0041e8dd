// sample_tokens. A thread takes a row, and reads it a tile at a time.
#include "cpu/ops.h"
#include "cpu/tasks.h"

namespace rlhf::RLHF_ISA {
namespace {

// See math/sampling.h.
template <class T>
class Reader {
 public:
  static constexpr int kParts = 16;
  static constexpr int kBins = 2048;

  Reader(const Operand& row, int64_t length, T scale) : row_(row), length_(length), scale_(scale) {}

  const Mass<T>& part(int i) const { return parts_[i]; }
  double bin(int i) const { return bins_[i]; }

  void weigh(Span columns, T edge) {
    for (int i = 0; i < kParts; ++i) parts_[i] = mass_of(even_part(columns, i, kParts), edge);
  }

  template <class Weight>
  Extent<T> fill(const Window<T>& window, Weight weight) {
    memset(bins_, 0, sizeof(bins_));
    const V low = splat<V>(number_of<T>(window.high - window.width));
    const V high = splat<V>(number_of<T>(window.high));
    Extent<T> extent;
    for_each_tile<kLanes<V>>(0, {0, length_}, [&](const Tile& tile) {
      const T* logits = read(tile);
      for (int i = 0; i < tile.size; i += kLanes<V>) {
        const V x = load<V>(logits + i);
        if (!any_lane((x >= low) & (x <= high))) continue;  // Most, after the first round.
        T weights[kLanes<V>];
        store(weights, weight(x));
        for (int lane = 0; lane < lesser(kLanes<V>, tile.size - i); ++lane) {
          const T logit = logits[i + lane];
          if (!window.holds(logit)) continue;
          bins_[window.bin_of(logit)] += weights[lane];
          extent = extent.merge({logit, logit});
        }
      }
    });
    return extent;
  }

 private:
  using V = Vector<T>;

  // The padding reads as -infinity.
  RLHF_INLINE const T* read(const Tile& tile) {
    const T* logits = tile.read(row_, buffer_);
    if (tile.padded != tile.size) store(buffer_.at + tile.size, splat<V>(-INFINITY));
    return logits;
  }

  Mass<T> mass_of(Span columns, T edge) {
    Mass<T> mass{static_cast<T>(kLowest<T>), 0};
    for_each_tile<kLanes<V>>(0, columns, [&](const Tile& tile) {
      const T* logits = read(tile);
      V largest = splat<V>(mass.max), sums{};
      for (int i = 0; i < tile.padded; i += kLanes<V>) {
        largest = at_least(largest, load<V>(logits + i));
      }
      const T max = max_lanes(largest);
      if (max < edge) return;
      const Weighing<T> weight{max, scale_};
      for (int i = 0; i < tile.padded; i += kLanes<V>) {
        const V x = load<V>(logits + i);
        sums += x < splat<V>(edge) ? V{} : weight(x);
      }
      mass = {max, mass.relative_to(max, scale_) + sum_lanes(sums)};
    });
    return mass;
  }

  const Operand row_;
  const int64_t length_;
  const T scale_;
  Buffer<T> buffer_;
  Mass<T> parts_[kParts];
  double bins_[kBins];
};

}  // namespace

void sample_tokens(const SamplingArgs& args, Context& context) {
  with_compute_type(args.compute, [&](auto zero) {
    using T = decltype(zero);
    in_parallel(context, args.rows.count, args.rows.length, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        Reader<T> reader(args.logits.row(row), args.rows.length, args.scale);
        Draw<T, Reader<T>>(args, reader).run(row, true);
      }
    });
  });
}

}  // namespace rlhf::RLHF_ISA
