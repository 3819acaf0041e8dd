// PPO's clipped surrogate: on each token's ratio with the dual clip, and on its row's as in GSPO.
#pragma once

#include "math/ratio.h"

namespace rlhf {

template <class V>
struct Surrogate {
  V plain;
  V value;
  Mask<V> clipped;
};

struct ClipRange {
  double lowest_ratio;
  double highest_ratio;

  // The comparison is strict, so a tie and a NaN both keep the unclipped term.
  template <class V>
  RLHF_INLINE Surrogate<V> operator()(V cost, V ratio) const {
    const V plain = cost * ratio, limited = cost * clamp(ratio, lowest_ratio, highest_ratio);
    return {plain, at_least(plain, limited), limited > plain};
  }
};

struct PpoLoss {
  static constexpr int kInputs = 4;  // logprobs, old_logprobs, advantages, weights
  static constexpr int kStats = 4;   // In the order given in ops/losses/_ppo.py.

  ClipRange clip;
  double dual_clip;  // Infinity for none.

  template <bool kDual = true, class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    const Ratio<V> ratio = ratio_of(in[0], in[1]);
    const V cost = -in[2], weight = in[3];
    const Surrogate<V> surrogate = clip(cost, ratio.value);
    const V ceiling = cost > V{} ? cost * splat<V>(dual_clip) : splat<V>(INFINITY);
    const Mask<V> capped = kDual ? surrogate.value > ceiling : Mask<V>{};

    const Mask<V> flat = surrogate.clipped || capped || ratio.limited;
    return {(capped ? ceiling : surrogate.value) * weight,
            flat ? V{} : surrogate.plain * weight,
            {indicator<V>(surrogate.clipped), indicator<V>(capped), ratio.excess, ratio.log}};
  }
};

// The default, which leaves the dual clip out of the inner loop.
struct SingleClipLoss : PpoLoss {
  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    return PpoLoss::operator()<false>(in);
  }
};

struct GspoLoss : PolicyLoss {
  static constexpr int kInputs = 5;  // The last is the geometric mean of the row's ratios.

  ClipRange clip;

  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    const V of_row = limit_ratio(in[4]);
    const Surrogate<V> surrogate = clip(-in[2], of_row);
    const Mask<V> flat = surrogate.clipped || exceeds(in[4] - of_row, 0);
    return term(surrogate.value, flat ? V{} : surrogate.plain, in[3], surrogate.clipped,
                ratio_of(in[0], in[1]));
  }
};

}  // namespace rlhf
