// Draws a token from a row of logits by inverting its cumulative distribution, with no sort.
//
// The draw is a search: weigh a few parts of the row, go into the part that holds the random
// number's share of the total, and repeat. That reads the row little more than once.
//
// Each of top-k, top-p and min-p keeps the logits from some edge up. The first two edges are found
// by a radix select: sum the logits' weights in bins of their leading bits, go into the bin where
// the running sum from the top reaches what is wanted, and repeat.
//
// A back end supplies a Reader of one row, which every thread that shares the row calls alike:
//
//   weigh(columns, edge)   sets part(i), for kParts even parts of the columns
//   fill(window, weight)   sets bin(i), and returns the Extent of the logits in the window
#pragma once

#include "math/vocabulary.h"

namespace rlhf {

struct SamplingArgs {
  Dtype compute;
  Rows rows;  // A row is one position's logits.
  Logits logits;
  Operand uniforms;
  double scale;    // 1 / temperature
  int64_t top_k;   // The row's length keeps all.
  double top_p;    // 1 keeps all.
  double min_gap;  // How far below the largest logit min-p keeps others. Infinity keeps all.
  Output tokens, logprobs, sampler_logprobs;
};

// Some logits' sum of e^((logit - max) * scale). With none, `max` is the lowest finite number.
template <class T>
struct Mass {
  T max;
  double sum;

  RLHF_INLINE double relative_to(T larger, T scale) const {
    return sum * exp_scaled(max - larger, scale);
  }

  RLHF_INLINE double logprob(double logit, double scale) const {
    return (logit - max) * scale - log(sum);
  }
};

// An integer that is in the same order as the number, and equal for 0 and -0.
template <class T>
using Key = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
template <class T>
constexpr Key<T> kSignBit = Key<T>{1} << (8 * sizeof(T) - 1);

template <class T>
RLHF_INLINE Key<T> key_of(T x) {
  const Key<T> bits = bit_cast<Key<T>>(x);
  return bits & kSignBit<T> ? -bits : bits | kSignBit<T>;
}

template <class T>
RLHF_INLINE T number_of(Key<T> key) {
  return bit_cast<T>(key & kSignBit<T> ? key ^ kSignBit<T> : Key<T>{0} - key);
}

// The keys from `high - width` to `high`, in bins of 2^shift. Bin 0 holds the largest.
template <class T>
struct Window {
  Key<T> high, width;
  int shift = 0;

  RLHF_INLINE Window(Key<T> low, Key<T> high, int bins) : high(high), width(high - low) {
    while (width >> shift >= static_cast<Key<T>>(bins)) ++shift;
  }

  RLHF_INLINE bool holds(T x) const { return high - key_of(x) <= width; }
  RLHF_INLINE int bin_of(T x) const { return (high - key_of(x)) >> shift; }
};

template <class T>
struct Extent {
  T min = INFINITY, max = -INFINITY;

  RLHF_INLINE Extent merge(const Extent& other) const {
    return {at_most(min, other.min), at_least(max, other.max)};
  }
};

// What a logit adds to its bin: 1 for top-k, and its unnormalised probability for top-p.
struct Counting {
  template <class V>
  RLHF_INLINE V operator()(V) const {
    return splat<V>(1);
  }
};

template <class T>
struct Weighing {
  T max, scale;

  template <class V>
  RLHF_INLINE V operator()(V x) const {
    return exp_scaled(x - splat<V>(max), splat<V>(scale));
  }
};

RLHF_INLINE Span even_part(Span columns, int index, int parts) {
  const int64_t each = ceil_div(columns.size(), parts);
  return {lesser(columns.begin + index * each, columns.end),
          lesser(columns.begin + (index + 1) * each, columns.end)};
}

template <class T, class Reader>
class Draw {
 public:
  RLHF_INLINE Draw(const SamplingArgs& args, Reader& reader)
      : args_(args), reader_(reader), scale_(args.scale) {}

  // `writes` is true in one of the threads that share the row.
  RLHF_INLINE void run(int64_t row, bool writes) {
    const Span whole{0, args_.rows.length};
    const double uniform = args_.uniforms.real(row);
    const Mass<T> all = weigh(whole, -INFINITY);
    Mass<T> kept = all;
    int64_t token = 0;
    const bool is_valid = all.sum > 0 && uniform >= 0 && uniform < 1;  // False for NaN.
    if (is_valid) {
      const T edge = edge_below(all.max);
      if (edge > -INFINITY) kept = weigh(whole, edge);
      token = search(whole, kept, edge, uniform);
    }
    if (!writes) return;
    const double logit = is_valid ? args_.logits.row(row).real(token) : kNaN;
    args_.tokens.template as<int64_t>()[row] = token;
    args_.logprobs.set(row, all.logprob(logit, args_.scale));
    args_.sampler_logprobs.set(row, kept.logprob(logit, args_.scale));
  }

 private:
  RLHF_INLINE Mass<T> weigh(Span columns, T edge) {
    reader_.weigh(columns, edge);
    Mass<T> total{static_cast<T>(kLowest<T>), 0};
    for (int i = 0; i < Reader::kParts; ++i) total.max = at_least(total.max, reader_.part(i).max);
    for (int i = 0; i < Reader::kParts; ++i) {
      total.sum += reader_.part(i).relative_to(total.max, scale_);
    }
    return total;
  }

  // The column at which the running sum passes `share` of `total`, whose parts the reader holds.
  RLHF_INLINE int64_t search(Span columns, Mass<T> total, T edge, double share) {
    while (true) {
      // Rounding may leave the target past the last part that has any mass, which then gets it.
      double left = share * total.sum, chosen_mass = 1, into_chosen = 0;
      int chosen = 0;
      for (int i = 0; i < Reader::kParts && left >= 0; ++i) {
        const double mass = reader_.part(i).relative_to(total.max, scale_);
        if (mass > 0) chosen = i, chosen_mass = mass, into_chosen = left;
        left -= mass;
      }
      columns = even_part(columns, chosen, Reader::kParts);
      if (columns.size() <= 1) return columns.begin;
      share = into_chosen / chosen_mass;
      total = weigh(columns, edge);
    }
  }

  // The lowest logit that the filters keep, or any number between it and the next below.
  RLHF_INLINE T edge_below(T max) {
    T edge = -INFINITY;
    if (args_.top_k == 1) return max;
    if (args_.top_k < args_.rows.length) edge = select(edge, max, Counting{}, args_.top_k, 0);
    if (args_.top_p < 1) edge = select(edge, max, Weighing<T>{max, scale_}, 0, args_.top_p);
    const double lowest = max - args_.min_gap;
    const T rounded = static_cast<T>(lowest);
    return at_most(at_least(edge, rounded < lowest ? number_of<T>(key_of(rounded) + 1) : rounded),
                   max);
  }

  // The edge at which the weights of the logits in [low, high], added from the top, reach `wanted`
  // plus `share` of their total.
  template <class Weight>
  RLHF_INLINE T select(T low, T high, Weight weight, double wanted, double share) {
    // Keys that differ only in the bits that the logits' type lacks are the same logit.
    const Dtype stored = args_.logits.first.dtype;
    const int lacking = stored == Dtype::kBFloat16 ? 16 : stored == Dtype::kFloat16 ? 13 : 0;
    Key<T> low_key = key_of(low), high_key = key_of(high);
    for (bool is_first = true;; is_first = false) {
      const Window<T> window(low_key, high_key, Reader::kBins);
      const Extent<T> extent = reader_.fill(window, weight);
      if (!(extent.min < extent.max)) return extent.min;
      for (int i = 0; is_first && i < Reader::kBins; ++i) wanted += share * reader_.bin(i);

      int chosen = 0;
      double left = wanted;
      for (int i = 0; i < Reader::kBins; ++i) {
        if (reader_.bin(i) == 0) continue;
        chosen = i, wanted = left;
        if ((left -= reader_.bin(i)) <= 0) break;
      }
      const Key<T> top = high_key - (static_cast<Key<T>>(chosen) << window.shift);
      const Key<T> depth = (Key<T>{1} << window.shift) - 1, to_lowest = top - key_of(extent.min);
      low_key = top - (depth < to_lowest ? depth : to_lowest);
      high_key = top < key_of(extent.max) ? top : key_of(extent.max);
      if ((high_key - low_key) >> lacking == 0) return number_of<T>(low_key);
    }
  }

  const SamplingArgs& args_;
  Reader& reader_;
  const T scale_;
};

}  // namespace rlhf
