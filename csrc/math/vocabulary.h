// What the ops over the vocabulary share: a softmax in one read.
//
// A formula keeps kSums sums over a row, of exponentials centred on the largest logit so far, and
// says how they change when a larger one turns up. Centred terms are small where they weigh most,
// so logits near -100 lose nothing.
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

// What backward needs of a row's forward pass.
struct SavedRow {
  double max;
  double log_sum;
  double own[2];  // The formula's.
};

struct VocabularyArgs {
  static constexpr int64_t kNoToken = -1;

  Dtype compute;
  Rows rows;         // A row is one position's logits.
  Logits logits[2];  // The second is the reference of exact_kl.
  Operand tokens, mask;
  double scale;  // 1 / temperature
  SavedRow* saved;

  Output results[2];    // Forward only: log-probs and entropy, or the KL.
  Operand upstream[2];  // Backward only, and optional: the gradient of each result.
  Output gradient;      // Backward only. It may be the logits' own memory.

  RLHF_INLINE bool kept(int64_t row) const { return !mask || mask.flag(row); }

  // kNoToken if there are none, or if the id is out of range.
  RLHF_INLINE int64_t token(int64_t row) const {
    const int64_t id = tokens ? tokens.integer(row) : kNoToken;
    return id >= 0 && id < rows.length ? id : kNoToken;
  }

  // `span` of a row's tokens, as its own columns.
  RLHF_INLINE Span columns(int64_t row, Span span) const {
    return {span.begin - row * rows.length, span.end - row * rows.length};
  }

  RLHF_INLINE double factor(int result, int64_t row) const {
    return upstream[result] ? upstream[result].real(row) * scale : 0;
  }

  RLHF_INLINE void finish_masked(int64_t row) const {
    saved[row] = {};
    results[0].set(row, 0);
    if (results[1]) results[1].set(row, 0);
  }
};

// The sums of some of a row.
template <class F, class V>
struct Partial {
  V max[F::kInputs];
  V sums[F::kSums];

  // The maximum is finite, so that a stretch of -infinity is not -infinity minus itself.
  template <class T = Lane<V>>
  static RLHF_INLINE Partial empty() {
    Partial partial{};
    RLHF_UNROLL
    for (V& x : partial.max) x = splat<V>(sizeof(T) == 8 ? -DBL_MAX : -FLT_MAX);
    return partial;
  }

  // Centres on `seen` wherever that is larger. A NaN shows in the sums either way.
  RLHF_INLINE void raise(const V (&seen)[F::kInputs], V scale) {
    V raised[F::kInputs];
    RLHF_UNROLL
    for (int k = 0; k < F::kInputs; ++k) raised[k] = at_least(max[k], seen[k]);
    F::recentre(sums, max, raised, scale);
    RLHF_UNROLL
    for (int k = 0; k < F::kInputs; ++k) max[k] = raised[k];
  }

  // No x may be above its maximum.
  RLHF_INLINE void add(const V (&x)[F::kInputs], V scale) { F::add(sums, max, x, scale); }

  RLHF_INLINE void absorb(Partial other, V scale) {
    raise(other.max, scale);
    other.raise(max, scale);
    RLHF_UNROLL
    for (int i = 0; i < F::kSums; ++i) sums[i] += other.sums[i];
  }
};

// Backward's way from a logit to its log-probability, floored.
template <class V>
struct LogSoftmax {
  V max;
  V scale;
  V log_sum;

  RLHF_INLINE LogSoftmax(const VocabularyArgs& args, int64_t row)
      : max(splat<V>(args.saved[row].max)),
        scale(splat<V>(args.scale)),
        log_sum(splat<V>(args.saved[row].log_sum)) {}

  RLHF_INLINE V operator()(V x) const { return floored((x - max) * scale - log_sum); }
};

}  // namespace rlhf
