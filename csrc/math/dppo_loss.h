// DPPO: the policy gradient, without the tokens whose probability has already moved too far.
#pragma once

#include "math/ratio.h"

namespace rlhf {

// In the order of DIVERGENCES in ops/losses/_dppo.py.
enum class Divergence { kTotalVariation, kKl, kCount };

struct DppoLoss : PolicyLoss {
  static constexpr double kEpsilon = 1e-8;

  double clip;
  double clip_high;
  double max_ratio;
  Divergence divergence;

  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    const Ratio<V> ratio = ratio_of(in[0], in[1]);
    const Mask<V> gains = in[2] > V{};
    // Positive if the probability moved the way that the advantage pushes it.
    const V along = gains ? ratio.log : -ratio.log;
    const V limit = gains ? splat<V>(clip_high) : splat<V>(clip);
    const Mask<V> dropped = along > V{} && in[2] == in[2] && is_far(in[0], in[1], limit);
    const V derivative = -in[2] * at_most(ratio.value, opaque(splat<V>(max_ratio)));
    return term(dropped ? V{} : derivative * in[0], dropped ? V{} : derivative, in[3], dropped,
                ratio);
  }

 private:
  template <class V>
  RLHF_INLINE Mask<V> is_far(V log_p, V log_q, V limit) const {
    if (divergence == Divergence::kTotalVariation) {
      return magnitude(exp_saturating(log_p) - exp_saturating(log_q)) > limit;
    }
    // q log(q / p) + (1 - q) log(odds) > limit, solved for the odds so that it needs no logarithm.
    const Exponential<V> q = exponential(log_q);
    const V rest = V{} - q.minus_one, epsilon = splat<V>(kEpsilon);
    const V odds = (rest + epsilon) / (epsilon - exponential(log_p).minus_one);
    const V bound = exp_saturating((limit + q.value * (log_p - log_q)) / rest);
    return (rest < V{} ? bound - odds : odds - bound) > V{} && odds > V{};
  }
};

}  // namespace rlhf
