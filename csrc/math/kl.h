// The KL divergence between a student's softmax P and a teacher's Q, in either direction.
//
// With p and q the two centred exponentials, d = log(q / p) and shift = log(sum(q) / sum(p)):
//
//   KL(P || Q) = shift - sum(p d) / sum(p)        KL(Q || P) = sum(q d) / sum(q) - shift
//
// Where the two nearly agree, these terms all but cancel. So sum(q - p) is kept as well, from the
// same d. Its rounding then cancels with them, and a KL of 1e-9 is still right.
#pragma once

#include "math/vocabulary.h"

namespace rlhf {

// What the two sets of capped logits are multiplied by.
template <class V>
struct Scales {
  V student, teacher;
  V minus_student, minus_ratio;  // The ratio is teacher / student.
  V near;                        // Maxima within this are close. Under unequal scales none are.

  explicit RLHF_INLINE Scales(const VocabularyArgs& args)
      : student(splat<V>(args.scale)),
        teacher(splat<V>(args.teacher_scale)),
        minus_student(splat<V>(-args.scale)),
        minus_ratio(splat<V>(-args.scale_ratio)),
        near(splat<V>(args.scale_ratio == 1 ? 1 : -1)) {}

  // d, subtracting first the pairs that are close, as those subtract exactly: the two logits if
  // the two maxima are close, and otherwise each logit and its maximum.
  RLHF_INLINE V log_ratio(const V (&x)[2], const V (&max)[2]) const {
    const V offset = max[0] - max[1];
    const Mask<V> far = magnitude(offset) > near;
    const V own = x[0] - (far ? max[0] : V{}), other = x[1] - (far ? max[1] : V{});
    return (multiply_add(other, minus_ratio, own) - (far ? V{} : offset)) * minus_student;
  }
};

// q - p, by a series in d = log(q / p) where the subtraction would cancel.
template <class V>
RLHF_INLINE V gap_between(V p, V q, V d) {
  const V series = d * taylor_tail<1, (kIsDouble<V> ? 12 : 6), 1>(d);  // e^d - 1
  return d * d < splat<V>(1.0 / 16) ? p * series : q - p;
}

// What normalises both sides of a whole row.
struct Normalizers {
  double max[2];
  double log_sum;  // The student's.
  double shift;
};

// The way from a pair of capped logits to log P, log Q and log(Q / P).
template <class V>
struct Softmaxes {
  Scales<V> scales;
  LogSoftmax<V> student, teacher;
  V shift;

  RLHF_INLINE Softmaxes(const VocabularyArgs& args, const Normalizers& row)
      : scales(args),
        student{splat<V>(row.max[0]), splat<V>(row.log_sum)},
        teacher{splat<V>(row.max[1]), splat<V>(row.log_sum + row.shift)},
        shift(splat<V>(row.shift)) {}

  RLHF_INLINE V log_p(const V (&x)[2]) const { return floored(student(x[0], scales.student)); }
  RLHF_INLINE V log_q(const V (&x)[2]) const { return floored(teacher(x[1], scales.teacher)); }
  RLHF_INLINE V log_ratio(const V (&x)[2]) const {
    return scales.log_ratio(x, {student.max, teacher.max}) - shift;
  }
};

// What the formulas over two sets of logits share: one result a row, and no ids.
template <class F>
struct OverPairs {
  static constexpr int kInputs = 2;
  static constexpr bool kHoldsLargest = false;

  static RLHF_INLINE bool is_simple(const VocabularyArgs& args) { return args.earlier_count == 0; }

  template <class T, bool kSimple, class Team>
  static RLHF_INLINE void finish(const VocabularyArgs& args, int64_t row, Partial<F, double> all,
                                 const Team& team) {
    if (team.lane != 0) return;
    args.merge_earlier<F>(all, row, kSimple ? 0 : args.earlier_count);
    args.results[0].set(row, at_least(F::close(args, row, all), 0.0));
  }

  template <class Team>
  static RLHF_INLINE void finish_masked(const VocabularyArgs& args, int64_t row, const Team& team) {
    if (team.lane != 0) return;
    args.saved_of<F>(row) = {};
    args.results[0].set(row, 0);
  }

  struct Upstream {
    double factor;
    bool any, reaches_all;

    RLHF_INLINE Upstream(const VocabularyArgs& args, int64_t row)
        : factor(args.factor(0, row)), any(factor != 0), reaches_all(any) {}
  };

  template <class Team>
  static RLHF_INLINE void correct_named(const VocabularyArgs&, int64_t, Span, const Team&) {}
};

// The sums of either direction, and the gradient of KL(P || Q).
struct Kl : OverPairs<Kl> {
  static constexpr int kSums = 4;
  static constexpr bool kTakesLogarithms = false;
  enum { kP, kQ, kWeighted, kGap };

  struct Saved {
    Partial<Kl, double> sums;
    double log_sum, shift;
    double mean;  // Of d.

    RLHF_INLINE Normalizers normalizers() const {
      return {{sums.max[0], sums.max[1]}, log_sum, shift};
    }
  };

  template <class V>
  struct Constants : Scales<V> {
    bool forward;

    // That side of the two which weighs d.
    RLHF_INLINE V weight(V p, V q) const { return forward ? q : p; }
  };

  template <class V>
  static RLHF_INLINE Constants<V> constants(const VocabularyArgs& args, int64_t) {
    return {Scales<V>(args), args.formula == VocabularyFormula::kForwardKl};
  }

  template <class V>
  struct Entry {
    V p, q, d, gap, weight;

    RLHF_INLINE Entry(const V (&x)[2], const V (&max)[2], const Constants<V>& c)
        : p(exp_scaled(x[0] - max[0], c.student)),
          q(exp_scaled(x[1] - max[1], c.teacher)),
          d(c.log_ratio(x, max)),
          gap(gap_between(p, q, d)),
          weight(c.weight(p, q)) {}

    // What has no probability adds nothing, even where the other side has none either.
    RLHF_INLINE V weigh(V x) const { return weight * (weight == V{} ? V{} : x); }
  };

  template <class V>
  static RLHF_INLINE void add(V (&sums)[kSums], const V (&max)[2], const V (&x)[2],
                              const Constants<V>& c) {
    const Entry<V> entry(x, max, c);
    sums[kP] += entry.p;
    sums[kQ] += entry.q;
    sums[kWeighted] += entry.weigh(entry.d);
    sums[kGap] += entry.gap;
  }

  template <class V>
  static RLHF_INLINE void recentre(V (&sums)[kSums], const V (&from)[2], const V (&to)[2],
                                   const Constants<V>& c) {
    const Entry<V> move(from, to, c);
    // Only one of the maxima may be real yet. With nothing summed, an infinite d must not count.
    const V summed = c.weight(sums[kP], sums[kQ]);
    sums[kWeighted] = move.weigh(sums[kWeighted] + (summed == V{} ? V{} : move.d * summed));
    sums[kGap] = move.q * sums[kGap] + move.gap * sums[kP];
    sums[kP] *= move.p;
    sums[kQ] *= move.q;
  }

  // Saves what backward needs of a row, and returns its result.
  static RLHF_INLINE double close(const VocabularyArgs& args, int64_t row,
                                  const Partial<Kl, double>& all) {
    const auto c = constants<double>(args, row);
    const double p = all.sums[kP], q = all.sums[kQ], gap = all.sums[kGap] / p;
    const double mean = all.sums[kWeighted] / c.weight(p, q);
    const double shift = fabs(gap) < 0.5 ? log1p(gap) : log(q / p);
    args.saved_of<Kl>(row) = {all, log(p), shift, mean};
    return c.forward ? mean - shift : shift - mean;
  }

  // d KL / d z = P (the mean of d - d)
  template <class V>
  struct Gradient {
    Softmaxes<V> both;
    V factor;

    RLHF_INLINE Gradient(const VocabularyArgs& args, int64_t row, const Upstream& upstream)
        : both(args, args.saved_of<Kl>(row).normalizers()), factor(splat<V>(-upstream.factor)) {
      both.shift = splat<V>(args.saved_of<Kl>(row).mean);
    }

    RLHF_INLINE V operator()(const V (&x)[2]) const {
      const V p = exp_floored(both.log_p(x));
      return p == V{} ? V{} : factor * p * both.log_ratio(x);
    }
  };
};

// The gradient of KL(Q || P), which is P - Q.
struct ForwardKl : Kl {
  template <class V>
  struct Gradient {
    Softmaxes<V> both;
    V factor;

    RLHF_INLINE Gradient(const VocabularyArgs& args, int64_t row, const Upstream& upstream)
        : both(args, args.saved_of<Kl>(row).normalizers()), factor(splat<V>(-upstream.factor)) {}

    RLHF_INLINE V operator()(const V (&x)[2]) const {
      const V p = exp_floored(both.log_p(x)), q = exp_floored(both.log_q(x));
      return x[0] == splat<V>(-INFINITY) ? V{} : factor * gap_between(p, q, both.log_ratio(x));
    }
  };
};

}  // namespace rlhf
