// PPO's clipped surrogate, with the dual clip for negative advantages.
#pragma once

#include "math/exp.h"
#include "math/loss.h"

namespace rlhf {

struct PpoLoss {
  static constexpr int kInputs = 4;  // logprobs, old_logprobs, advantages, weights
  static constexpr int kStats = 4;   // In the order given in ops/_ppo_loss.py.
  static constexpr double kLogRatioLimit = 20;

  double lowest_ratio;
  double highest_ratio;
  double dual_clip;  // Infinity for none.

  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    const V difference = in[0] - in[1];
    const V cost = -in[2];
    const V weight = in[3];
    const V log_ratio = clamp(difference, -kLogRatioLimit, kLogRatioLimit);
    const Exponential<V> ratio = exponential(log_ratio);

    // Comparisons are strict, so a tie and a NaN both keep the unclipped term.
    const V plain = cost * ratio.value;
    const V limited = cost * clamp(ratio.value, lowest_ratio, highest_ratio);
    const Mask<V> clipped = limited > plain;
    const V larger = clipped ? limited : plain;
    const V ceiling = cost > V{} ? cost * splat<V>(dual_clip) : splat<V>(INFINITY);
    const Mask<V> capped = larger > ceiling;

    const Mask<V> flat = clipped || capped || exceeds(difference, kLogRatioLimit);
    return {(capped ? ceiling : larger) * weight,
            flat ? V{} : plain * weight,
            {indicator<V>(clipped), indicator<V>(capped), ratio.excess, log_ratio}};
  }
};

}  // namespace rlhf
