// Scans whose factor changes from step to step. The carry is the next step's z, in float64.
#pragma once

#include "math/exp.h"
#include "math/gae.h"

namespace rlhf {

// z[t] = term + factor * z[t + 1], where a factor of exactly 0 cuts.
template <class V>
struct LinearStep {
  CarryMap<Episodes::kMany, V> own;

  // A scale of NaN would be taken for a cut, so a factor that is not finite spoils the term.
  static RLHF_INLINE LinearStep of(V term, V factor) {
    return {{factor == V{} ? splat<V>(kNaN) : factor, term + (factor - factor)}};
  }

  RLHF_INLINE auto map(const Discounts&) const { return own; }
  RLHF_INLINE V advantage(V carry) const { return own(carry); }
  RLHF_INLINE V target(V z, V) const { return z; }
};

// The gradients of that scan, by a scan from the first step to the last:
//
//   grad_term[t] = upstream[t] + carry        grad_factor[t] = grad_term[t] * z[t + 1]
//
// and the carry that leaves is factor * grad_term[t]. They stand in for returns and advantages.
template <class V>
struct AdjointStep {
  CarryMap<Episodes::kMany, V> own;
  V upstream, next_z;

  // What is not finite does not cross a cut. A factor of 0 otherwise has a gradient like any other.
  static RLHF_INLINE AdjointStep of(V upstream, V factor, V next_z) {
    const Mask<V> cut = factor == V{};
    return {LinearStep<V>::of(cut ? V{} : factor * upstream, factor).own, upstream,
            cut && next_z - next_z != V{} ? V{} : next_z};
  }

  RLHF_INLINE auto map(const Discounts&) const { return own; }
  RLHF_INLINE V advantage(V carry) const { return (upstream + carry) * next_z; }
  RLHF_INLINE V target(V, V carry) const { return upstream + carry; }
};

// The importance ratio in float64, as errors multiply up along a trace. For float32 results a short
// series does: its error is at most 1e-9 of the log-ratio, which is what ends the trace.
template <class T, class V>
RLHF_INLINE V trace_ratio(V log_ratio) {
  return exp_saturating<sizeof(T) == 4 ? 8 : 0>(log_ratio);
}

template <class V>
struct Transition {
  V reward, value, next_value, gamma, lam, rho;
  Mask<V> terminated, truncated;
};

// V-trace. With no log-ratios it is GAE:
//
//   z[t]         = min(rho, max_rho) * delta + min(rho, max_c) * gamma * lam * z[t + 1]
//   advantage[t] = min(rho, max_advantage_rho) * (delta + gamma * lam * z[t + 1])
template <class V>
struct TraceStep {
  CarryMap<Episodes::kMany, V> to_z, to_advantage;
  V value;

  static RLHF_INLINE TraceStep of(const Transition<V>& step, const ScanArgs& args) {
    V gamma = splat<V>(args.gamma), lam = splat<V>(args.lam);
    if (args.step_gammas) gamma = step.gamma;
    if (args.step_lams) lam = step.lam;
    const Mask<V> ended = step.terminated || gamma == V{};
    V delta = td_error(step.reward, step.value, ended ? V{} : step.next_value, splat<V>(1) - gamma);
    if (args.step_gammas || args.step_lams) {
      const V one = splat<V>(1);
      delta = gamma >= V{} && gamma <= one && lam >= V{} && lam <= one ? delta : splat<V>(kNaN);
    }
    const V decay = ended || step.truncated || lam == V{} ? splat<V>(kNaN) : gamma * lam;
    if (!args.log_ratios) return {{decay, delta}, {decay, delta}, step.value};

    const auto capped = [&](double limit) { return at_most(step.rho, opaque(splat<V>(limit))); };
    const V weight = capped(args.max_advantage_rho);
    return {{capped(args.max_c) * decay, capped(args.max_rho) * delta},
            {weight * decay, weight * delta},
            step.value};
  }

  RLHF_INLINE auto map(const Discounts&) const { return to_z; }
  RLHF_INLINE V advantage(V carry) const { return to_advantage(carry); }
  RLHF_INLINE V target(V, V carry) const { return value + to_z(carry); }
};

}  // namespace rlhf
