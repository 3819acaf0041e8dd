// What the ops over the vocabulary share: a softmax in one read.
//
// A formula keeps kSums sums over a row, of exponentials centred on the largest logit so far, and
// says how they change when a larger one turns up. Centred terms are small where they weigh most,
// so logits near -100 lose nothing. Its `constants` are what it needs beside a row's logits.
#pragma once

#include <cfloat>

#include "common/rows.h"
#include "math/exp.h"

namespace rlhf {

// [rows, vocabulary], in runs of evenly spaced rows, so that `logits[:, :-1]` needs no copy.
struct Logits {
  Operand first;
  int64_t run = 1;
  int64_t row_stride = 0;
  int64_t run_stride = 0;

  RLHF_INLINE Operand row(int64_t index) const {
    const int64_t offset = index / run * run_stride + index % run * row_stride;
    return {first.as<char>() + offset * size_of(first.dtype), 0, first.dtype};
  }
};

// The ids that each row names: first its tokens, and then its support, in ascending order.
struct Ids {
  static constexpr int64_t kPadding = -1;

  Operand tokens, support;
  int64_t token_count = 0;
  int64_t count = 0;
  bool has_support = false;
  bool pads_tokens = false;  // Otherwise a token of -1 is a bad one.

  RLHF_INLINE int64_t at(int64_t row, int64_t i) const {
    return i < token_count ? tokens.integer(row * token_count + i)
                           : support.integer(row * (count - token_count) + i - token_count);
  }

  RLHF_INLINE bool is_padding(int64_t row, int64_t i) const {
    return (pads_tokens || i >= token_count) && at(row, i) == kPadding;
  }

  RLHF_INLINE bool is_repeat(int64_t row, int64_t i) const {
    const int64_t id = at(row, i);
    bool repeat = i > token_count && at(row, i - 1) == id;
    RLHF_ROLLED
    for (int64_t k = 0; k < lesser(i, token_count); ++k) repeat |= at(row, k) == id;
    return repeat;
  }
};

// A soft cap, applied as logits are read: formulas see tanh(tanh_scale * logit).
template <class V>
RLHF_INLINE V capped(V logit, V tanh_scale) {
  return logit == splat<V>(-INFINITY) ? logit : hyperbolic_tangent(logit * tanh_scale);
}

// The derivative of tanh, from its value.
template <class V>
RLHF_INLINE V cap_derivative(V y) {
  return at_least(splat<V>(1) - y * y, opaque(V{}));
}

// The divergences are in the order of KINDS in ops/vocabulary/_divergence.py.
enum class VocabularyFormula { kReverseKl, kForwardKl, kJsd, kCount, kTokenLogprobs };

struct VocabularyArgs {
  VocabularyFormula formula;
  Dtype compute;
  Rows rows;         // A row is one position's logits.
  Logits logits[2];  // The second is a divergence's teacher.
  Operand mask;
  double tanh_scale;  // Of the soft cap, or 0.
  double scale;       // The distribution is softmax(scale * capped logits).
  void* saved;        // The formula's Saved, for each row.

  Output results[2];    // Forward only: log-probs and entropy, or the divergence.
  Operand upstream[2];  // Backward only, and optional: the gradient of each result.
  Output gradient;      // Backward only. It may be the logits' own memory.

  // The logits may be one slice of the vocabulary.
  bool reads_rows = true;  // In forward. Not if the slice is empty, or the ids' logits suffice.
  const void* earlier;     // [earlier_count, rows]: `saved` of other slices, to merge with this.
  int64_t earlier_count;

  // For a divergence.
  double teacher_tanh_scale, teacher_scale;
  double scale_ratio;  // teacher_scale / scale
  double beta;
  const void* first_pass;  // Kl's `saved` over the whole vocabulary, for Jsd's forward.

  // The rest is for token_logprobs.
  static constexpr int64_t kNamedOnly = -1;
  Ids ids;
  int64_t first_id;  // That of column 0; or kNamedOnly, if column i is the row's i-th id.
  Output picked;     // [rows, ids.count]: each id's capped logit, or NaN if no slice had it.
  Operand earlier_picked;

  RLHF_INLINE double cap_of(int input) const { return input ? teacher_tanh_scale : tanh_scale; }
  RLHF_INLINE bool kept(int64_t row) const { return !mask || mask.flag(row); }

  // `span` of a row's tokens, as its own columns.
  RLHF_INLINE Span columns(int64_t row, Span span) const {
    return {span.begin - row * rows.length, span.end - row * rows.length};
  }

  // The column of a row's i-th id. It may lie outside the row.
  RLHF_INLINE int64_t column_of(int64_t row, int64_t i) const {
    const int64_t id = ids.at(row, i);
    return id < 0 ? -1 : first_id == kNamedOnly ? i : id - first_id;
  }

  // An upstream gradient, times the constant factors of the way back to a logit.
  RLHF_INLINE double factor(int result, int64_t i) const {
    const double chain = tanh_scale != 0 ? scale * tanh_scale : scale;
    return upstream[result] ? upstream[result].real(i) * chain : 0;
  }

  template <class F>
  RLHF_INLINE typename F::Saved& saved_of(int64_t row) const {
    return static_cast<typename F::Saved*>(saved)[row];
  }

  // Adds to a row's `sums` those of the first `count` other slices.
  template <class F, class Sums>
  RLHF_INLINE void merge_earlier(Sums& sums, int64_t row, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      const auto& other = static_cast<const typename F::Saved*>(earlier)[i * rows.count + row];
      sums.absorb(other.sums, F::template constants<double>(*this, row));
    }
  }
};

template <class T>
constexpr double kLowest = sizeof(T) == 8 ? -DBL_MAX : -FLT_MAX;

// The sums of some of a row. If F::kHoldsLargest, the largest logit itself is not in them.
template <class F, class V>
struct Partial {
  V max[F::kInputs];
  V sums[F::kSums];

  // Unless it stands for a logit, the maximum is finite, so that a stretch of -infinity is not
  // -infinity minus itself.
  template <class T = Lane<V>>
  static RLHF_INLINE Partial empty() {
    Partial partial{};
    RLHF_UNROLL
    for (V& x : partial.max) x = splat<V>(F::kHoldsLargest ? -INFINITY : kLowest<T>);
    return partial;
  }

  // Centres on `seen` wherever that is larger. A NaN shows in the sums either way.
  template <class Constants>
  RLHF_INLINE void raise(const V (&seen)[F::kInputs], const Constants& constants) {
    V raised[F::kInputs];
    RLHF_UNROLL
    for (int k = 0; k < F::kInputs; ++k) raised[k] = at_least(max[k], seen[k]);
    F::recentre(sums, max, raised, constants);
    RLHF_UNROLL
    for (int k = 0; k < F::kInputs; ++k) max[k] = raised[k];
  }

  // No x may be above its maximum.
  template <class Constants>
  RLHF_INLINE void add(const V (&x)[F::kInputs], const Constants& constants) {
    F::add(sums, max, x, constants);
  }

  // Moves `x` into `largest`, a running maximum. What is left in `x` is what the sums must take.
  static RLHF_INLINE void challenge(V (&largest)[F::kInputs], V (&x)[F::kInputs]) {
    RLHF_UNROLL
    for (int k = 0; k < F::kInputs; ++k) {
      const V winner = at_least(largest[k], x[k]);
      if constexpr (F::kHoldsLargest) x[k] = at_most(x[k], largest[k]);
      largest[k] = winner;
    }
  }

  // Takes in one more column, of any size.
  template <class Constants>
  RLHF_INLINE void take(const V (&column)[F::kInputs], const Constants& constants) {
    Partial seen = *this, left;
    memcpy(left.max, column, sizeof(column));
    challenge(seen.max, left.max);
    raise(seen.max, constants);
    add(left.max, constants);
  }

  template <class Constants>
  RLHF_INLINE void absorb(Partial other, const Constants& constants) {
    F::kHoldsLargest ? take(other.max, constants) : raise(other.max, constants);
    other.raise(max, constants);
    RLHF_UNROLL
    for (int i = 0; i < F::kSums; ++i) sums[i] += other.sums[i];
  }
};

// The way from a capped logit to its log-probability.
template <class V>
struct LogSoftmax {
  V max;
  V log_sum;

  RLHF_INLINE V operator()(V x, V scale) const { return (x - max) * scale - log_sum; }
};

}  // namespace rlhf
