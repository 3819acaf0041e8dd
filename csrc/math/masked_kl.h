// Estimators of KL(policy || reference) from one sampled token.
#pragma once

#include "math/ratio.h"

namespace rlhf {

// In the order of ESTIMATORS in ops/losses/_kl.py.
enum class Estimator { kK1, kK2, kK3, kAbs, kCount };

template <class V>
RLHF_INLINE Term<V> estimate_kl(Estimator estimator, V d) {
  if (estimator == Estimator::kK1) return {d, splat<V>(1)};
  if (estimator == Estimator::kK2) return {d * d * splat<V>(0.5), d};
  if (estimator == Estimator::kK3) {
    const Exponential<V> e = exponential(-d);
    return {e.excess, -e.minus_one};
  }
  // 0 and NaN are their own signs.
  const V sign = d > V{} ? splat<V>(1) : d < V{} ? splat<V>(-1) : d;
  return {d * sign, sign};
}

struct MaskedKl {
  static constexpr int kInputs = 2;  // logprobs, ref_logprobs
  static constexpr int kStats = 0;

  Estimator estimator;
  Estimator gradient;
  double limit;             // Of the value; infinity for none.
  double derivative_limit;  // Values beyond it have no gradient.

  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    const V d = in[0] - in[1];
    const Term<V> own = estimate_kl(estimator, d);
    const V derivative =
        gradient == estimator ? own.derivative : estimate_kl(gradient, d).derivative;
    return {clamp(own.value, -limit, limit),
            exceeds(own.value, derivative_limit) ? V{} : derivative};
  }
};

// The default and dearest estimator, with no choice left for the inner loop to make.
struct MaskedK3 : MaskedKl {
  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    return MaskedKl{Estimator::kK3, Estimator::kK3, limit, derivative_limit}(in);
  }
};

// The estimate times the importance ratio, for tokens that an older policy sampled.
struct WeightedKl {
  static constexpr int kInputs = 3;  // logprobs, ref_logprobs, old_logprobs
  static constexpr int kStats = 0;

  MaskedKl unweighted;

  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    const V pair[] = {in[0], in[1]};
    const Term<V> own = unweighted(pair);
    const Ratio<V> ratio = ratio_of(in[0], in[2]);
    V through_both = own.derivative + own.value;
    if (unweighted.estimator == Estimator::kK3 && unweighted.gradient == Estimator::kK3) {
      // That sum is d itself, and its exponentials would cancel.
      through_both = own.value < splat<V>(unweighted.limit) ? in[0] - in[1] : through_both;
    }
    return {ratio.value * own.value, ratio.value * (ratio.limited ? own.derivative : through_both)};
  }
};

}  // namespace rlhf
