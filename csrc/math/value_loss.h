// PPO's clipped squared error for the critic.
#pragma once

#include "math/loss.h"

namespace rlhf {

struct ValueLoss {
  static constexpr int kInputs = 3;  // values, old_values, returns
  static constexpr int kStats = 1;   // clip_fraction

  double clip;  // Infinity for none; old_values then has no effect, even if NaN.

  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    const V error = in[0] - in[2];
    const V move = clip < INFINITY ? in[0] - in[1] : V{};
    // Differences first: old + clip would round at the values' magnitude, not the errors'.
    const V limited_error = (in[1] - in[2]) + clamp(move, -clip, clip);
    const V plain = error * error;
    const V limited = limited_error * limited_error;
    const Mask<V> clipped = exceeds(move, clip) && limited > plain;
    const V larger = move != move ? move : clipped ? limited : plain;
    return {larger * splat<V>(0.5), clipped ? V{} : error, {indicator<V>(clipped)}};
  }
};

}  // namespace rlhf
