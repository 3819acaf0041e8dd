// SAPO: a sigmoid of the ratio in place of PPO's clip.
#pragma once

#include "math/ratio.h"

namespace rlhf {

struct SapoLoss : PolicyLoss {
  struct Gate {
    double tau;
    double height = 4 / tau;
  };
  Gate positive, negative;

  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    const Ratio<V> ratio = ratio_of(in[0], in[1]);
    const Mask<V> gains = in[2] > V{};
    const V x = (gains ? splat<V>(positive.tau) : splat<V>(negative.tau)) * ratio.minus_one;
    // The sigmoid at |x| and at -|x|. Their product is its derivative, with nothing to cancel.
    const V decayed = exp_floored(floored(-magnitude(x)));
    const V upper = splat<V>(1) / (splat<V>(1) + decayed), lower = decayed * upper;
    const V height = gains ? splat<V>(positive.height) : splat<V>(negative.height);
    const V derivative = (splat<V>(-4) * in[2]) * ratio.value * (upper * lower);
    return term(-in[2] * height * (x < V{} ? lower : upper), ratio.limited ? V{} : derivative,
                in[3], Mask<V>{}, ratio);
  }
};

}  // namespace rlhf
