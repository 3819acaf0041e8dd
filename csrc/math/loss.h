// What all losses share. A loss is a formula from kInputs numbers per token to a Term, and a
// reduction. Forward also leaves each Term's derivative, so backward only scales, whatever the
// formula.
#pragma once

#include "common/rows.h"
#include "math/lanes.h"

namespace rlhf {

constexpr int kMostInputs = 5;
constexpr int kMostStats = 4;

template <class V>
struct Term {
  V value;
  V derivative;  // With respect to the first input.
  V stats[kMostStats] = {};
};

// In the order of REDUCTIONS in ops/losses/_declaration.py. The last two are MaskedReduce's alone.
enum class Reduction {
  kNone,
  kSum,
  kTokenMean,
  kSeqMeanTokenMean,
  kSeqMeanTokenSum,
  kRowSum,
  kRowMean,
  kCount
};

// Sums over unmasked tokens. A few terms at a time are added in the compute type, and those
// sums in float64.
template <class V = double>
struct Totals {
  V loss{};
  V tokens{};
  V rows{};  // Non-empty ones.
  V stats[kMostStats] = {};

  template <int kStats>
  RLHF_INLINE void add(const Term<V>& term, Mask<V> keep) {
    loss += keep ? term.value : V{};
    tokens += indicator<V>(keep);
    RLHF_UNROLL
    for (int i = 0; i < kStats; ++i) stats[i] += keep ? term.stats[i] : V{};
  }

  // Adds what `add` has gathered in `few`; `widen` makes a double of each of its sums.
  template <int kStats, class Narrow, class Widen>
  RLHF_INLINE void absorb(const Totals<Narrow>& few, Widen widen) {
    loss += widen(few.loss);
    tokens += widen(few.tokens);
    RLHF_UNROLL
    for (int i = 0; i < kStats; ++i) stats[i] += widen(few.stats[i]);
  }

  RLHF_INLINE Totals merge(const Totals& other) const {
    Totals sum{loss + other.loss, tokens + other.tokens, rows + other.rows};
    RLHF_UNROLL
    for (int i = 0; i < kMostStats; ++i) sum.stats[i] = stats[i] + other.stats[i];
    return sum;
  }
};

struct LossInput {
  Operand tokens;
  Operand per_row;  // Stands in for `tokens`. With neither, the input is 1.

  RLHF_INLINE double constant(int64_t row) const { return per_row ? per_row.real(row) : 1; }
};

struct Reducing {
  Dtype compute;
  Rows rows;
  Operand mask;
  Reduction reduction;
  // From forward to backward, if there is one: 1 / denominator, then if it weighs rows each
  // row's 1 / tokens.
  double* scales;

  RLHF_INLINE bool per_token() const { return reduction == Reduction::kNone; }
  RLHF_INLINE bool per_row() const { return reduction >= Reduction::kRowSum; }
  RLHF_INLINE bool weighs_rows() const {
    return reduction == Reduction::kSeqMeanTokenMean || reduction == Reduction::kRowMean;
  }
  RLHF_INLINE bool counts_rows() const { return reduction >= Reduction::kSeqMeanTokenMean; }
};

struct LossArgs : Reducing {
  LossInput inputs[kMostInputs];
  bool has_normalizer;
  Coefficient normalizer;
  Output loss;
  Output stats;        // If the formula has any: the number of tokens, then their means.
  Output derivatives;  // Optional. Those of masked tokens are 0.

  // Turns `share`, all or some of the totals of a row of `tokens`, into its part of the batch's.
  // Of the shares of one row, exactly one must lead. If per_row(), it has the row's whole loss.
  RLHF_INLINE Totals<> close_row(int64_t row, Totals<> share, double tokens, bool leads) const {
    share.rows = leads && tokens > 0;
    if (weighs_rows()) {
      const double weight = tokens > 0 ? 1 / tokens : 0;
      share.loss *= weight;
      if (leads && scales) scales[1 + row] = weight;
    }
    if (leads && per_row()) loss.set(row, share.loss);
    return share;
  }

  RLHF_INLINE void finish(const Totals<>& totals) const {
    const double denominator = has_normalizer                       ? normalizer.value()
                               : counts_rows() && !per_row()        ? totals.rows
                               : reduction == Reduction::kTokenMean ? totals.tokens
                                                                    : 1;
    if (scales) scales[0] = denominator == 0 ? 0 : 1 / denominator;
    if (!per_token() && !per_row()) loss.set(0, denominator == 0 ? 0 : totals.loss / denominator);
    if (stats) stats.set(0, totals.tokens);
    RLHF_UNROLL
    for (int i = 0; i < kMostStats; ++i) {
      if (1 + i < stats.size) {
        stats.set(1 + i, totals.tokens > 0 ? totals.stats[i] / totals.tokens : 0);
      }
    }
  }
};

struct LossGradientArgs : Reducing {
  Operand derivatives;  // If absent, 1.
  Operand upstream;
  Output gradient;

  // A denominator of 0 makes the loss a constant, whatever the tokens hold.
  RLHF_INLINE bool has_gradient() const { return scales[0] != 0; }

  // Unless per_token(): the derivative of what follows the loss by each of the row's terms.
  RLHF_INLINE double row_upstream(int64_t row) const {
    return upstream.real(per_row() ? row : 0) * scales[0] * (weighs_rows() ? scales[1 + row] : 1);
  }

  // A masked token's derivative is 0, so the mask is needed only where a factor may not be finite.
  template <class T>
  RLHF_INLINE Operand mask_beside(T row_upstream) const {
    return !derivatives || per_token() || row_upstream - row_upstream != 0 ? mask : Operand{};
  }
};

}  // namespace rlhf
