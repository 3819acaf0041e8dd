// The per-token reward of RL from human feedback: a KL penalty, and the score at the end.
//
// Without rewards to write, the same kernel gives the rows' ratios for GSPO and importance weights.
#pragma once

#include "math/masked_kl.h"

namespace rlhf {

// What is known of a row, or of a piece of one.
struct RowKl {
  double kl = 0;
  int64_t last = -1;  // The last unmasked token.
  int64_t tokens = 0;

  RLHF_INLINE RowKl merge(const RowKl& other) const {
    return {kl + other.kl, greater(last, other.last), tokens + other.tokens};
  }
};

template <class V>
struct Penalty {
  V kl;
  V reward;
};

template <class V>
RLHF_INLINE Penalty<V> penalty(Estimator estimator, V beta, V logprob, V ref, Mask<V> keep) {
  const V kl = estimate_kl(estimator, logprob - ref).value;
  return {keep ? kl : V{}, keep ? V{} - beta * kl : V{}};
}

// What is kept of a row's estimates.
enum class RowResult { kSum, kExpOfSum, kExpOfMean };

struct KlRewardsArgs {
  Dtype compute;
  Rows rows;
  Operand logprobs, ref_logprobs, mask;  // Per token.
  Operand scores, truncated;             // Per row.
  Estimator estimator;
  Coefficient beta;
  RowResult row_result;
  Output rewards, kl;  // `rewards` may be absent.

  // To be called once the penalty at `whole.last` is stored and visible to the caller.
  template <class T>
  RLHF_INLINE void finish_row(int64_t row, const RowKl& whole) const {
    double result = whole.kl;
    if (row_result == RowResult::kExpOfMean) result /= greater(whole.tokens, 1);
    if (row_result != RowResult::kSum) result = exp_saturating(result);
    kl.as<T>()[row] = static_cast<T>(result);
    if (!rewards || whole.last < 0 || (truncated && truncated.flag(row))) return;
    rewards.as<T>()[whole.last] += static_cast<T>(scores.real(row));
  }
};

}  // namespace rlhf
