// KL(softmax(logits) || softmax(ref_logits)).
//
// With p and q the two centred exponentials and d = log(p / q):
//
//   KL = sum(p d) / sum(p) + log(sum(q) / sum(p))
//
// A policy stays near its reference, where these two terms all but cancel. So sum(q - p) is kept
// as well, from the same d. Its rounding then cancels with them, and a KL of 1e-9 is still right.
#pragma once

#include "math/vocabulary.h"

namespace rlhf {

struct ExactKl {
  static constexpr int kInputs = 2;
  static constexpr int kSums = 4;
  static constexpr bool kHasToken = false;
  enum { kP, kQ, kWeighted, kGap };

  // d, subtracting first the pairs that are close, as those subtract exactly: the two logits if
  // the two maxima are close, and otherwise each logit and its maximum.
  template <class V>
  static RLHF_INLINE V log_ratio(const V (&x)[2], const V (&max)[2], V scale) {
    const V offset = max[0] - max[1];
    const Mask<V> far = exceeds(offset, 1);
    const V difference = (x[0] - (far ? max[0] : V{})) - (x[1] - (far ? max[1] : V{}));
    return (difference - (far ? V{} : offset)) * scale;
  }

  template <class V>
  struct Entry {
    V p, q, d, gap;

    RLHF_INLINE Entry(const V (&x)[2], const V (&max)[2], V scale)
        : p(exp_scaled(x[0] - max[0], scale)),
          q(exp_scaled(x[1] - max[1], scale)),
          d(log_ratio(x, max, scale)) {
      const V series = -d * taylor_tail<1, (kIsDouble<V> ? 12 : 6), 1>(-d);  // e^-d - 1
      gap = d * d < splat<V>(1.0 / 16) ? p * series : q - p;
    }

    // What has no probability adds nothing, even where the reference has none either.
    RLHF_INLINE V weigh(V x) const { return p * (p == V{} ? V{} : x); }
  };

  template <class V>
  static RLHF_INLINE void add(V (&sums)[kSums], const V (&max)[2], const V (&x)[2], V scale) {
    const Entry<V> entry(x, max, scale);
    sums[kP] += entry.p;
    sums[kQ] += entry.q;
    sums[kWeighted] += entry.weigh(entry.d);
    sums[kGap] += entry.gap;
  }

  template <class V>
  static RLHF_INLINE void recentre(V (&sums)[kSums], const V (&from)[2], const V (&to)[2],
                                   V scale) {
    const Entry<V> move(from, to, scale);
    // Only one of the maxima may be real yet. With nothing summed, an infinite d must not count.
    const V moved = sums[kP] == V{} ? V{} : move.d * sums[kP];
    sums[kWeighted] = move.weigh(sums[kWeighted] + moved);
    sums[kGap] = move.q * sums[kGap] + move.gap * sums[kP];
    sums[kP] *= move.p;
    sums[kQ] *= move.q;
  }

  static RLHF_INLINE void finish(const VocabularyArgs& args, int64_t row,
                                 const Partial<ExactKl, double>& all) {
    const double p = all.sums[kP];
    const double mean = all.sums[kWeighted] / p;
    const double gap = all.sums[kGap] / p;
    const double kl = mean + (fabs(gap) < 0.5 ? log1p(gap) : log(all.sums[kQ] / p));
    args.saved[row] = {all.max[0], log(p), {all.max[1], mean}};
    args.results[0].set(row, at_least(kl, 0.0));
  }

  // d KL / d z = probability * (d - the mean of d)
  template <class V>
  struct Gradient {
    LogSoftmax<V> log_softmax;
    V ref_max;
    V mean;
    V factor;

    RLHF_INLINE Gradient(const VocabularyArgs& args, int64_t row)
        : log_softmax(args, row),
          ref_max(splat<V>(args.saved[row].own[0])),
          mean(splat<V>(args.saved[row].own[1])),
          factor(splat<V>(args.factor(0, row))) {}

    RLHF_INLINE V operator()(const V (&x)[2]) const {
      const V p = exp_floored(log_softmax(x[0]));
      const V max[] = {log_softmax.max, ref_max};
      return p == V{} ? V{} : factor * p * (log_ratio(x, max, log_softmax.scale) - mean);
    }
  };
};

}  // namespace rlhf
