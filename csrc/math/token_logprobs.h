// The log-probabilities of a row's tokens, and its entropy.
//
// With z = (logit - max) * scale, s = sum e^z and u = sum z e^z:
//
//   logprob = z[token] - log s        entropy = log s - u / s
//
// The sums leave out the largest logit, whose e^z is 1. It often has a probability like 1 - 1e-9,
// and a float32 sum that held it would lose the rest.
//
// A kernel sums over the whole row. The few ids that the row names are dealt with here, in float64.
#pragma once

#include "math/vocabulary.h"

namespace rlhf {

struct TokenLogprobs {
  static constexpr int kInputs = 1;
  static constexpr int kSums = 2;
  static constexpr bool kHoldsLargest = true;
  static constexpr bool kTakesLogarithms = false;
  enum { kRest, kMoment };  // s - 1, and u / scale.

  using Sums = Partial<TokenLogprobs, double>;

  struct Saved {
    Sums sums;
    double log_sum;
    double entropy;
    LogSoftmax<double> of_tokens;  // Over the support, if there is one.
  };

  template <class V>
  static RLHF_INLINE V constants(const VocabularyArgs& args, int64_t) {
    return splat<V>(args.scale);
  }

  // A stretch of -infinity must not be -infinity minus itself.
  template <class V>
  static RLHF_INLINE Decayed<V> term(V x, V max, V scale) {
    // Not at_least: nvcc would repeat its inline assembly for every logit.
    const V lowest = splat<V>(kLowest<Lane<V>>);
    return decayed(x - (max < lowest ? lowest : max), scale);
  }

  template <class V>
  static RLHF_INLINE void add(V (&sums)[kSums], const V (&max)[1], const V (&x)[1], V scale) {
    const Decayed<V> entry = term(x[0], max[0], scale);
    sums[kRest] += entry.power;
    sums[kMoment] += entry.x * entry.power;
  }

  template <class V>
  static RLHF_INLINE void recentre(V (&sums)[kSums], const V (&from)[1], const V (&to)[1],
                                   V scale) {
    const Decayed<V> shift = term(from[0], to[0], scale);
    sums[kMoment] = shift.power * (sums[kMoment] + shift.x * sums[kRest]);
    sums[kRest] *= shift.power;
  }

  // An infinite maximum makes it NaN, as does having no logit.
  static RLHF_INLINE LogSoftmax<double> log_softmax(const Sums& all) {
    return {all.max[0], log1p(all.sums[kRest]) + (all.max[0] - all.max[0])};
  }

  static RLHF_INLINE double picked(const VocabularyArgs& args, int64_t row, int64_t i) {
    return Operand{args.picked.data, 0, args.picked.dtype}.real(row * args.ids.count + i);
  }

  static RLHF_INLINE double logprob(const LogSoftmax<double>& over, double x, double scale) {
    return at_most(over(x, scale), -over.log_sum);
  }

  static RLHF_INLINE Exponential<double> probability(double log_p) {
    Exponential<double> p = exponential(log_p);
    if (log_p <= kFloor<double>) p.value = 0;
    return p;
  }

  // What a row's ids add up to.
  struct Named {
    Sums support;
    double scale;
    double validity;  // 0, or NaN if some id has no logit.

    RLHF_INLINE Named merge(const Named& other) const {
      Named both{support, scale, validity + other.validity};
      if (other.support.max[0] != -INFINITY) both.support.absorb(other.support, scale);
      return both;
    }
  };

  // Whether `finish` may be compiled as kSimple, which is small enough to end a CUDA kernel with.
  static RLHF_INLINE bool is_simple(const VocabularyArgs& args) {
    return args.ids.count == 1 && !args.ids.has_support && args.earlier_count <= 1;
  }

  // T is the type that the kernel capped in, so that the largest logit has the same bits here.
  template <class T, bool kSimple, class Team>
  static RLHF_INLINE void finish(const VocabularyArgs& args, int64_t row, Sums all,
                                 const Team& team) {
    const Ids& ids = args.ids;
    const bool has_support = !kSimple && ids.has_support;
    const int64_t count = kSimple ? 1 : ids.count, tokens = kSimple ? 1 : ids.token_count;
    args.merge_earlier<TokenLogprobs>(all, row,
                                      kSimple ? args.earlier_count > 0 : args.earlier_count);

    Named named{Sums::empty(), args.scale, 0};
    for (int64_t i = team.lane; i < count; i += team.size) {
      const int64_t column = args.column_of(row, i);
      double x = args.earlier_picked ? args.earlier_picked.real(row * count + i) : kNaN;
      if (column >= 0 && column < args.rows.length) {
        x = args.logits[0].row(row).real(column);
        if (args.tanh_scale != 0) x = capped(static_cast<T>(x), static_cast<T>(args.tanh_scale));
      }
      const bool padding = ids.is_padding(row, i);
      args.picked.set(row * count + i, padding ? 0 : x);
      if (padding) continue;
      if (x != x) named.validity = kNaN;
      if (has_support && !ids.is_repeat(row, i)) named.support.take({x}, args.scale);
    }
    named = team.reduce(named);

    LogSoftmax<double> whole = log_softmax(all);
    LogSoftmax<double> over = has_support ? log_softmax(named.support) : whole;
    // What no result depends on is kept finite, so that two calls' outputs compare equal.
    if (has_support && !args.reads_rows && args.earlier_count == 0) whole.log_sum = 0;
    if (has_support && over.max == -INFINITY) over.log_sum = 0;
    over.log_sum += named.validity;
    for (int64_t k = team.lane; k < tokens; k += team.size) {
      const double own = logprob(over, picked(args, row, k), args.scale);
      args.results[0].set(row * tokens + k, ids.is_padding(row, k) ? 0 : own);
    }
    if (team.lane != 0) return;
    const double mean = all.sums[kMoment] * args.scale / (1 + all.sums[kRest]);
    const double entropy = whole.log_sum - mean + named.validity;
    args.saved_of<TokenLogprobs>(row) = {all, whole.log_sum, entropy, over};
    args.results[1].set(row, entropy);
  }

  template <class Team>
  static RLHF_INLINE void finish_masked(const VocabularyArgs& args, int64_t row, const Team& team) {
    for (int64_t i = team.lane; i < args.ids.count; i += team.size) {
      args.picked.set(row * args.ids.count + i, 0);
      if (i < args.ids.token_count) args.results[0].set(row * args.ids.token_count + i, 0);
    }
    if (team.lane != 0) return;
    args.saved_of<TokenLogprobs>(row) = {};
    args.results[1].set(row, 0);
  }

  // A row's upstream gradients.
  struct Upstream {
    double grad_id = 0;      // Summed over the tokens that are one given id,
    double grad_others = 0;  // and over the other tokens.
    double grad_entropy;
    bool any;
    bool reaches_all;  // Whether ids that the row does not name get a gradient.

    RLHF_INLINE Upstream(const VocabularyArgs& args, int64_t row, int64_t id = INT64_MIN)
        : grad_entropy(args.factor(1, row)), any(grad_entropy != 0) {
      RLHF_ROLLED
      for (int64_t k = 0; k < args.ids.token_count; ++k) {
        if (args.ids.is_padding(row, k)) continue;
        const double factor = args.factor(0, row * args.ids.token_count + k);
        const bool same = args.ids.at(row, k) == id;
        grad_id += same ? factor : 0;
        grad_others += same ? 0 : factor;
        any |= factor != 0;
      }
      reaches_all = args.ids.has_support ? grad_entropy != 0 : any;
    }
  };

  // d logprob / d z = [it is the token] - p        d entropy / d z = -p (log p + entropy)
  //
  // This is for the ids that the row does not name; `correct_named` then writes the others.
  template <class V>
  struct Gradient {
    LogSoftmax<V> log_softmax;
    V scale;
    V constant;
    V log_p_factor;

    RLHF_INLINE Gradient(const VocabularyArgs& args, int64_t row, const Upstream& upstream)
        : scale(splat<V>(args.scale)), log_p_factor(splat<V>(-upstream.grad_entropy)) {
      const Saved& saved = args.saved_of<TokenLogprobs>(row);
      const double grad_tokens = args.ids.has_support ? 0 : upstream.grad_others;
      log_softmax = {splat<V>(saved.sums.max[0]), splat<V>(saved.log_sum)};
      constant = splat<V>(-grad_tokens - upstream.grad_entropy * saved.entropy);
    }

    RLHF_INLINE V operator()(const V (&x)[1]) const {
      const V log_p = floored(log_softmax(x[0], scale));
      return exp_floored(log_p) * (constant + log_p_factor * log_p);
    }
  };

  // Writes the gradient of each named id in `columns`. It reads no logits: they may be overwritten.
  template <class Team>
  static RLHF_INLINE void correct_named(const VocabularyArgs& args, int64_t row, Span columns,
                                        const Team& team) {
    const Saved& saved = args.saved_of<TokenLogprobs>(row);
    for (int64_t i = team.lane; i < args.ids.count; i += team.size) {
      const int64_t column = args.column_of(row, i);
      if (column < columns.begin || column >= columns.end || args.ids.is_repeat(row, i)) continue;
      const Upstream upstream(args, row, args.ids.at(row, i));
      const double x = picked(args, row, i), log_q = logprob(saved.of_tokens, x, args.scale);
      const Exponential<double> q = probability(log_q);
      double result = -upstream.grad_id * q.minus_one - upstream.grad_others * q.value;
      if (upstream.grad_entropy != 0) {
        const double log_p = floored(logprob({saved.sums.max[0], saved.log_sum}, x, args.scale));
        result -= upstream.grad_entropy * probability(log_p).value * (log_p + saved.entropy);
      }
      if (args.tanh_scale != 0) result *= cap_derivative(x);
      args.gradient.set(row * args.rows.length + column, log_q == -INFINITY ? 0 : result);
    }
  }
};

}  // namespace rlhf
