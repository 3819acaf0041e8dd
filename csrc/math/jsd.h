// The generalised Jensen-Shannon divergence of Agarwal et al. 2024:
//
//   beta KL(Q || M) + (1 - beta) KL(P || M),        M = (1 - beta) P + beta Q
//
// M needs both normalizers, so this is a second read of the row, after that of Kl. Each term is
// taken from the log-ratio of P and Q, which is accurate where the two nearly agree.
#pragma once

#include "math/kl.h"

namespace rlhf {

struct Jsd : OverPairs<Jsd> {
  static constexpr int kSums = 2;
  static constexpr bool kTakesLogarithms = true;
  enum { kValue, kStudent };  // The result, and KL(P || M).

  struct Saved {
    Partial<Jsd, double> sums;
    Normalizers normalizers;
    double mean;  // Of log(P / M).
  };

  template <class V>
  struct Constants : Softmaxes<V> {
    V of_student, of_teacher;  // Their weights in M.

    RLHF_INLINE Constants(const VocabularyArgs& args, const Normalizers& row)
        : Softmaxes<V>(args, row),
          of_student(splat<V>(1 - args.beta)),
          of_teacher(splat<V>(args.beta)) {}
  };

  static RLHF_INLINE Normalizers first_pass(const VocabularyArgs& args, int64_t row) {
    return static_cast<const Kl::Saved*>(args.first_pass)[row].normalizers();
  }

  template <class V>
  static RLHF_INLINE Constants<V> constants(const VocabularyArgs& args, int64_t row) {
    return {args, first_pass(args, row)};
  }

  // One id's P, Q and M, relative to the larger of P and Q, so that nothing overflows.
  template <class V>
  struct Entry {
    Mask<V> student_leads;
    V of_larger, of_smaller;          // Their weights in M.
    V share;                          // smaller / larger
    V larger_over_m, smaller_over_m;  // As logarithms.

    RLHF_INLINE Entry(const V (&x)[2], const Constants<V>& c) {
      const V d = c.log_ratio(x), log_share = floored(-magnitude(d));
      const Exponential<V> e = exponential(log_share);
      student_leads = d < V{};
      of_larger = student_leads ? c.of_student : c.of_teacher;
      of_smaller = student_leads ? c.of_teacher : c.of_student;
      share = e.value;
      larger_over_m = -logarithm(of_larger + of_smaller * share, of_smaller * e.minus_one);
      smaller_over_m = larger_over_m + log_share;
    }
  };

  template <class V>
  static RLHF_INLINE void add(V (&sums)[kSums], const V (&)[2], const V (&x)[2],
                              const Constants<V>& c) {
    const Entry<V> e(x, c);
    const V larger = exp_floored(e.student_leads ? c.log_p(x) : c.log_q(x));
    const V first = larger == V{} ? V{} : larger * e.larger_over_m;
    const V second = larger == V{} ? V{} : larger * e.share * e.smaller_over_m;
    sums[kValue] += e.of_larger * first + e.of_smaller * second;
    sums[kStudent] += e.student_leads ? first : second;
  }

  // These sums are of probabilities, which have no centre.
  template <class V>
  static RLHF_INLINE void recentre(V (&)[kSums], const V (&)[2], const V (&)[2],
                                   const Constants<V>&) {}

  static RLHF_INLINE double close(const VocabularyArgs& args, int64_t row,
                                  const Partial<Jsd, double>& all) {
    args.saved_of<Jsd>(row) = {all, first_pass(args, row), all.sums[kStudent]};
    return all.sums[kValue];
  }

  // d JSD / d z = (1 - beta) P (log(P / M) - the mean of that)
  template <class V>
  struct Gradient {
    Constants<V> c;
    V mean, factor;

    RLHF_INLINE Gradient(const VocabularyArgs& args, int64_t row, const Upstream& upstream)
        : c(args, args.saved_of<Jsd>(row).normalizers),
          mean(splat<V>(args.saved_of<Jsd>(row).mean)),
          factor(splat<V>(upstream.factor * (1 - args.beta))) {}

    RLHF_INLINE V operator()(const V (&x)[2]) const {
      const Entry<V> e(x, c);
      const V p = exp_floored(c.log_p(x));
      const V log_over_m = e.student_leads ? e.larger_over_m : e.smaller_over_m;
      return p == V{} ? V{} : factor * p * (log_over_m - mean);
    }
  };
};

static_assert(sizeof(Jsd::Saved) == sizeof(Kl::Saved), "one op returns either");

}  // namespace rlhf
