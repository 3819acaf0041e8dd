// Generalised advantage estimation as a scan of affine maps.
//
// One number, the carry, passes from each step to the one before it:
//
//   advantage[t] = rewards[t] - values[t] + carry[t + 1]
//   carry[t]     = gamma * values[t] + gamma * lam * advantage[t]
//
// As the carry brings the next value along, a masked token is just the identity map, and nothing
// has to search for the next unmasked one. The price is that values cancel inside the scan, so the
// carry is float64 whatever the inputs are. That also keeps rounding from adding up over long rows.
#pragma once

#include "common/rows.h"
#include "math/lanes.h"

namespace rlhf {

enum class Episodes {
  kOnePerRow,  // gae: a mask skips tokens.
  kMany,       // rollout_gae: flags cut the carry.
};

struct Discounts {
  double gamma;
  double decay;         // gamma * lam
  double value_weight;  // Of values[t] in carry[t]: gamma, or 0 if next values are given per step.

  template <class V>
  RLHF_INLINE V carry(V value, V advantage) const {
    return splat<V>(decay) * advantage + splat<V>(value_weight) * value;
  }

  // Whether TD errors may be computed and summed in float32.
  //
  // A step then errs by at most 8 roundings of the largest term, 4.8e-7, and the errors of
  // 1 / (1 - decay) steps add up. This decay keeps that under 1e-5 even if all have one sign.
  // Under a steeper discount the advantages outgrow the returns, which they would then swamp.
  RLHF_INLINE bool suit_float32() const { return decay <= 0.951 && 2 * (1 - gamma) <= 1 - decay; }
};

// Differences first, so that it rounds at the size of the change in value, not of the values.
template <class V>
RLHF_INLINE V td_error(V reward, V value, V next_value, V one_minus_gamma) {
  return reward + (next_value - value) - one_minus_gamma * next_value;
}

template <class V>
RLHF_INLINE V td_error(V reward, V value, V next_value, const Discounts& d) {
  return td_error(reward, value, next_value, splat<V>(1 - d.gamma));
}

struct ScanArgs {
  Dtype compute;
  Rows rows;
  double gamma;
  double lam;
  // Per token. All but `rewards` may be absent.
  Operand rewards, values, mask, next_values, terminated, truncated;
  // Per token, for math/traces.h. The first two stand in for `gamma` and `lam`.
  Operand step_gammas, step_lams, log_ratios;
  double max_rho, max_c, max_advantage_rho;
  // Per sequence, and optional. `final_values` applies where `bootstrapped` is set or absent.
  Operand lams, final_values, bootstrapped;
  Output advantages, returns;  // `advantages` may be absent.

  RLHF_INLINE Discounts discounts(int64_t sequence) const {
    const double own_lam = lams ? lams.real(sequence) : lam;
    const double decay = own_lam >= 0 && own_lam <= 1 ? gamma * own_lam : kNaN;
    return {gamma, decay, next_values ? 0 : gamma};
  }

  // The carry that enters a sequence's last step.
  RLHF_INLINE double last_carry(int64_t sequence) const {
    const bool goes_on = final_values && (!bootstrapped || bootstrapped.flag(sequence));
    return goes_on ? gamma * final_values.real(sequence) : 0;
  }
};

// carry -> offset + scale * carry. A scale of 0 cannot end an episode, as 0 * NaN would leak into
// the one before. A scale of NaN marks the cut instead: it survives composition at no cost.
template <Episodes kEpisodes, class V = double>
struct CarryMap {
  V scale;
  V offset;

  static RLHF_INLINE CarryMap identity() { return {splat<V>(1), V{}}; }

  RLHF_INLINE V operator()(V carry) const {
    const V passed = offset + scale * carry;
    if constexpr (kEpisodes == Episodes::kMany) {
      return scale == scale ? passed : offset;
    } else {
      return passed;
    }
  }

  // The map of these steps followed in time by `later`. Associative, not commutative.
  RLHF_INLINE CarryMap merge(const CarryMap& later) const {
    return {scale * later.scale, (*this)(later.offset)};
  }
};

template <Episodes kEpisodes, class V = double>
struct Step;

template <class V>
struct Step<Episodes::kOnePerRow, V> {
  V gain;
  V value;
  Mask<V> keep;

  static RLHF_INLINE Step of(V reward, V value, Mask<V> keep) {
    return {reward - value, value, keep};
  }

  RLHF_INLINE CarryMap<Episodes::kOnePerRow, V> map(const Discounts& d) const {
    return {keep ? splat<V>(d.decay) : splat<V>(1), keep ? d.carry(value, gain) : V{}};
  }
  RLHF_INLINE V advantage(V carry) const { return keep ? gain + carry : V{}; }
  RLHF_INLINE V target(V advantage, V) const { return keep ? advantage + value : V{}; }
};

// A few steps of one episode in float32, for discounts that suit it.
//
// Their TD errors are taken as if the value after them were their own last one. The difference
// arrives with the carry, and only there do values cancel, in float64.
template <int kCount>
class FloatSteps {
 public:
  // `keep` has a bit for each step.
  RLHF_INLINE FloatSteps(const float (&rewards)[kCount], const float (&values)[kCount],
                         unsigned keep, const Discounts& d)
      : keep_(keep) {
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) first_ = kept(i) ? values[i] : first_;
    stand_in_ = d.gamma * first_;
    RLHF_UNROLL
    for (int i = kCount - 1; i >= 0; --i) {
      deltas_[i] = td_error(rewards[i], values[i], first_, d);
      values_[i] = values[i];
      first_ = kept(i) ? values[i] : first_;
    }
  }

  RLHF_INLINE CarryMap<Episodes::kOnePerRow> map(const Discounts& d) const {
    double scale = 1;
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) scale *= kept(i) ? d.decay : 1;
    float advantages[kCount];
    const float passed = sum(d, 0, advantages);
    return {scale, d.gamma * first_ - scale * stand_in_ + passed};
  }

  RLHF_INLINE void walk(const Discounts& d, double carry, float (&advantages)[kCount],
                        float (&returns)[kCount]) const {
    sum(d, static_cast<float>(carry - stand_in_), advantages);
    RLHF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      returns[i] = kept(i) ? advantages[i] + values_[i] : 0;
      advantages[i] = kept(i) ? advantages[i] : 0;
    }
  }

 private:
  RLHF_INLINE bool kept(int i) const { return keep_ >> i & 1; }

  // Returns decay * the first advantage. Near 1, float32 holds 1 - decay far better than decay.
  RLHF_INLINE float sum(const Discounts& d, float passed, float (&advantages)[kCount]) const {
    const float leak = static_cast<float>(1 - d.decay);
    RLHF_UNROLL
    for (int i = kCount - 1; i >= 0; --i) {
      advantages[i] = deltas_[i] + passed;
      passed = kept(i) ? fmaf(-leak, advantages[i], advantages[i]) : passed;
    }
    return passed;
  }

  float deltas_[kCount], values_[kCount];
  float first_ = 0;  // The first unmasked value.
  double stand_in_;  // gamma * the last unmasked value: the carry that the TD errors assume.
  unsigned keep_;
};

template <class V>
struct Step<Episodes::kMany, V> {
  V gain;
  V value;
  Mask<V> cut;

  // `next_value` is 0 where the carry brings it.
  static RLHF_INLINE Step of(V reward, V value, V next_value, Mask<V> terminated, Mask<V> truncated,
                             const Discounts& d) {
    return {td_error(reward, value, terminated ? V{} : next_value, d), value,
            terminated || truncated};
  }

  RLHF_INLINE CarryMap<Episodes::kMany, V> map(const Discounts& d) const {
    return {cut ? splat<V>(kNaN) : splat<V>(d.decay), d.carry(value, gain)};
  }
  RLHF_INLINE V advantage(V carry) const { return cut ? gain : gain + carry; }
  RLHF_INLINE V target(V advantage, V) const { return advantage + value; }
};

}  // namespace rlhf
