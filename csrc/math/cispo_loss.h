// CISPO: the policy gradient, weighted by a clamped ratio that has no gradient itself.
#pragma once

#include "math/ratio.h"

namespace rlhf {

struct CispoLoss : PolicyLoss {
  double min_ratio;
  double max_ratio;

  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    const Ratio<V> ratio = ratio_of(in[0], in[1]);
    const V clamped = clamp(ratio.value, min_ratio, max_ratio), derivative = -in[2] * clamped;
    return term(derivative * in[0], derivative, in[3], exceeds(ratio.value - clamped, 0), ratio);
  }
};

}  // namespace rlhf
