// The log-probability of one token, and the entropy.
//
// With z = (logit - max) / temperature, s = sum e^z and u = sum z e^z:
//
//   logprob = z[token] - log s        entropy = log s - u / s
//
// Kernels leave the token itself out of the sums, and `finish` adds it in float64. A sampled
// token often has a probability like 1 - 1e-9, and a float32 sum that held it would lose the rest.
#pragma once

#include "math/vocabulary.h"

namespace rlhf {

struct TokenLogprobs {
  static constexpr int kInputs = 1;
  static constexpr int kSums = 2;
  static constexpr bool kHasToken = true;
  enum { kSum, kMoment };

  template <class V>
  static RLHF_INLINE void add(V (&sums)[kSums], const V (&max)[1], const V (&x)[1], V scale) {
    const V z = floored((x[0] - max[0]) * scale);
    const V e = exp_floored(z);
    sums[kSum] += e;
    sums[kMoment] += z * e;
  }

  template <class V>
  static RLHF_INLINE void recentre(V (&sums)[kSums], const V (&from)[1], const V (&to)[1],
                                   V scale) {
    const V shift = floored((from[0] - to[0]) * scale);
    const V e = exp_floored(shift);
    sums[kMoment] = e * (sums[kMoment] + shift * sums[kSum]);
    sums[kSum] *= e;
  }

  static RLHF_INLINE void finish(const VocabularyArgs& args, int64_t row,
                                 Partial<TokenLogprobs, double> all) {
    const int64_t token = args.token(row);
    const double x[] = {token == args.kNoToken ? kNaN : args.logits[0].row(row).real(token)};
    all.raise(x, args.scale);
    const double others = all.sums[kSum];
    all.add(x, args.scale);

    const double z = (x[0] - all.max[0]) * args.scale;
    const double log_sum = z == 0 ? log1p(others) : log(all.sums[kSum]);
    const double entropy = log_sum - all.sums[kMoment] / all.sums[kSum];
    args.saved[row] = {all.max[0], log_sum, {z - log_sum, entropy}};
    args.results[0].set(row, z - log_sum);
    args.results[1].set(row, entropy);
  }

  // d logprob / d z = [it is the token] - p        d entropy / d z = -p (log p + entropy)
  template <class V>
  struct Gradient {
    LogSoftmax<V> log_softmax;
    V constant;
    V slope;
    Lane<V> at_token;

    RLHF_INLINE Gradient(const VocabularyArgs& args, int64_t row) : log_softmax(args, row) {
      const double of_logprob = args.factor(0, row), of_entropy = args.factor(1, row);
      const double logprob = args.saved[row].own[0], entropy = args.saved[row].own[1];
      constant = splat<V>(-of_logprob - of_entropy * entropy);
      slope = splat<V>(-of_entropy);
      const Exponential<double> p = exponential(logprob);
      const double own = -of_logprob * p.minus_one - of_entropy * p.value * (logprob + entropy);
      at_token = static_cast<Lane<V>>(logprob == -INFINITY ? 0 : own);
    }

    // Of every logit but the token's.
    RLHF_INLINE V operator()(const V (&x)[1]) const {
      const V log_p = log_softmax(x[0]);
      return exp_floored(log_p) * (constant + slope * log_p);
    }
  };
};

}  // namespace rlhf
