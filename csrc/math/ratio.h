// The importance ratio of a token under two policies, which every policy loss starts from.
#pragma once

#include "math/exp.h"
#include "math/loss.h"

namespace rlhf {

constexpr double kLogRatioLimit = 20;
constexpr double kRatioLimit = 485165195.4097903;  // e^20

template <class V>
struct Ratio : Exponential<V> {
  V log;
  Mask<V> limited;  // The ratio then has no gradient.
};

template <class V>
RLHF_INLINE Ratio<V> ratio_of(V logprob, V old_logprob) {
  const V difference = logprob - old_logprob;
  const V log = clamp(difference, -kLogRatioLimit, kLogRatioLimit);
  return {exponential_in_range<false>(log, log), log, exceeds(difference, kLogRatioLimit)};
}

// A whole row's ratio arrives as an input, and is held to the same limit.
template <class V>
RLHF_INLINE V limit_ratio(V ratio) {
  return clamp(ratio, 1 / kRatioLimit, kRatioLimit);
}

// What the policy losses after PPO's share. The statistics are in the order of
// ops/losses/_policy.py.
struct PolicyLoss {
  static constexpr int kInputs = 4;  // logprobs, old_logprobs, advantages, weights
  static constexpr int kStats = 3;

  template <class V>
  static RLHF_INLINE Term<V> term(V value, V derivative, V weight, Mask<V> clipped,
                                  const Ratio<V>& ratio) {
    return {value * weight, derivative * weight, {indicator<V>(clipped), ratio.excess, ratio.log}};
  }
};

}  // namespace rlhf
