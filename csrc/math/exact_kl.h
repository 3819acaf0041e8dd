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
  static constexpr bool kHoldsLargest = false;
  enum { kP, kQ, kWeighted, kGap };

  using Sums = Partial<ExactKl, double>;

  struct Saved {
    Sums sums;
    double log_sum;
    double mean;  // Of d.
  };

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

  static RLHF_INLINE bool is_simple(const VocabularyArgs& args) { return args.earlier_count == 0; }

  template <class T, bool kSimple, class Team>
  static RLHF_INLINE void finish(const VocabularyArgs& args, int64_t row, Sums all,
                                 const Team& team) {
    if (team.lane != 0) return;
    args.merge_earlier<ExactKl>(all, row, kSimple ? 0 : args.earlier_count);
    const double p = all.sums[kP];
    const double mean = all.sums[kWeighted] / p;
    const double gap = all.sums[kGap] / p;
    const double kl = mean + (fabs(gap) < 0.5 ? log1p(gap) : log(all.sums[kQ] / p));
    args.saved_of<ExactKl>(row) = {all, log(p), mean};
    args.results[0].set(row, at_least(kl, 0.0));
  }

  template <class Team>
  static RLHF_INLINE void finish_masked(const VocabularyArgs& args, int64_t row, const Team& team) {
    if (team.lane != 0) return;
    args.saved_of<ExactKl>(row) = {};
    args.results[0].set(row, 0);
  }

  struct Upstream {
    double grad_kl;
    bool any, reaches_all;

    RLHF_INLINE Upstream(const VocabularyArgs& args, int64_t row)
        : grad_kl(args.factor(0, row)), any(grad_kl != 0), reaches_all(any) {}
  };

  // d KL / d z = probability * (d - the mean of d)
  template <class V>
  struct Gradient {
    LogSoftmax<V> log_softmax;
    V ref_max, mean, scale, factor;

    RLHF_INLINE Gradient(const VocabularyArgs& args, int64_t row, const Upstream& upstream)
        : scale(splat<V>(args.scale)), factor(splat<V>(upstream.grad_kl)) {
      const Saved& saved = args.saved_of<ExactKl>(row);
      log_softmax = {splat<V>(saved.sums.max[0]), splat<V>(saved.log_sum)};
      ref_max = splat<V>(saved.sums.max[1]);
      mean = splat<V>(saved.mean);
    }

    RLHF_INLINE V operator()(const V (&x)[2]) const {
      const V p = exp_floored(floored(log_softmax(x[0], scale)));
      const V max[] = {log_softmax.max, ref_max};
      return p == V{} ? V{} : factor * p * (log_ratio(x, max, scale) - mean);
    }
  };

  // A row names no ids.
  template <class Team>
  static RLHF_INLINE void correct_named(const VocabularyArgs&, int64_t, Span, const Team&) {}
};

}  // namespace rlhf
