// Where each row's tokens lie, padded or packed.
#pragma once

#include "common/operand.h"

namespace rlhf {

struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  RLHF_INLINE int64_t size() const { return end - begin; }

  // One of `parts` nearly equal pieces, some perhaps empty. The cuts are multiples of `quantum`
  // (a power of two) from token 0, which keeps vector accesses aligned.
  RLHF_INLINE Span part(int64_t index, int64_t parts, int64_t quantum) const {
    if (parts == 1) return *this;
    const int64_t base = begin & -quantum;
    const int64_t each = ceil_div(end - base, parts * quantum) * quantum;
    return {bounded(base + index * each, begin, end),
            bounded(base + (index + 1) * each, begin, end)};
  }
};

// A tensor seen as [count, length, columns], with the sequences along the middle axis.
struct Rows {
  int64_t count = 0;
  int64_t length = 0;   // Of packed rows, the mean.
  int64_t columns = 1;  // More than 1 in a time-major buffer.
  int64_t tokens = 0;
  Operand offsets;  // cu_seqlens, if packed.

  static RLHF_INLINE Rows single(int64_t tokens) { return {1, tokens, 1, tokens, {}}; }

  // Offsets on a device are checked only after the kernel ran, so none is trusted here.
  RLHF_INLINE Span span(int64_t row) const {
    if (!offsets) return {row * length, (row + 1) * length};
    const int64_t begin = bounded(offsets.integer(row), 0, tokens);
    return {begin, bounded(offsets.integer(row + 1), begin, tokens)};
  }

  // Whether offset i, of 0 to `count`, is in order.
  RLHF_INLINE bool offset_ok(int64_t i) const {
    const int64_t offset = offsets.integer(i);
    const bool ascends = i == 0 ? offset == 0 : offset >= offsets.integer(i - 1);
    return ascends && (i < count || offset == tokens);
  }
};

// The threads that finish a row together, where one does it alone. A CUDA Group is the other kind.
struct Solo {
  static constexpr int lane = 0;
  static constexpr int size = 1;

  template <class State>
  RLHF_INLINE State reduce(const State& state) const {
    return state;
  }
};

}  // namespace rlhf
