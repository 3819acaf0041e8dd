// Truncated or masked importance weights: a "loss" that is never reduced or differentiated.
#pragma once

#include "math/ratio.h"

namespace rlhf {

// In the order of LEVELS in ops/losses/_importance_weights.py.
enum class Level { kToken, kSequence, kGeometric, kCount };

struct ImportanceWeights {
  static constexpr int kInputs = 3;  // logprobs, sampler_logprobs, the row's ratio
  static constexpr int kStats = 4;   // Outside the bounds, KL, the weight, and its square.

  double min_ratio;
  double max_ratio;
  bool by_row;
  bool drops;

  template <class V>
  RLHF_INLINE Term<V> operator()(const V (&in)[kInputs]) const {
    const Ratio<V> own = ratio_of(in[0], in[1]);
    const V ratio = by_row ? limit_ratio(in[2]) : own.value;
    V weight = clamp(ratio, min_ratio, max_ratio);
    const Mask<V> outside = exceeds(ratio - weight, 0);
    if (drops) weight = outside ? V{} : weight;
    return {weight, V{}, {indicator<V>(outside), own.excess, weight, weight * weight}};
  }
};

}  // namespace rlhf
