// Dividing work among torch's threads. The pieces depend on the shape alone and are combined in
// index order, so the bits do not depend on how many threads there are.
#pragma once

#include "common/kernels.h"
#include "cpu/tile.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace rlhf::RLHF_ISA {

// Enough work to repay waking a thread.
constexpr int64_t kTaskTokens = 8192;

// A decaying carry ends up subnormal and stays there, which costs some x86 cores a hundred cycles
// an operation. This also gives all threads one floating-point mode.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Calls body(begin, end) on ranges that cover [0, count), whose items hold `tokens` each.
template <class Body>
void in_parallel(Context& context, int64_t count, int64_t tokens, Body body) {
  const Context::Task task = [](int64_t begin, int64_t end, void* state) {
    [[maybe_unused]] const FlushSubnormals mode;
    (*static_cast<Body*>(state))(begin, end);
  };
  const int64_t grain = ceil_div(kTaskTokens, greater(tokens, 1));
  if (count > grain) return context.parallel_for(count, grain, task, &body);
  if (count > 0) task(0, count, &body);
}

// A task is several short rows, or one of the `parts` of a long row.
struct Tasks {
  Rows rows;
  int64_t parts = greater(rows.length / kTaskTokens, 1);
  int64_t rows_each = greater(kTaskTokens / greater(rows.length, 1), 1);
  int64_t count = ceil_div(rows.count, rows_each) * parts;

  // Calls body(task, row, span) for each piece; those of one task in order, on one thread.
  template <class Body>
  void run(Context& context, Body body) const {
    in_parallel(context, count, kTaskTokens, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task / parts * rows_each;
        const int64_t part = task % parts;
        for (int64_t row = first; row < lesser(first + rows_each, rows.count); ++row) {
          body(task, row, rows.span(row).part(part, parts, kTile));
        }
      }
    });
  }
};

template <class State>
State merge_all(const State* states, int64_t count) {
  State merged{};
  for (int64_t i = 0; i < count; ++i) merged = merged.merge(states[i]);
  return merged;
}

// Up to a tile of neighbouring columns of a time-major buffer: a lane each, never transposed.
struct Strip {
  int64_t first_sequence;
  int64_t first_token;
  int64_t stride;
  int width;

  RLHF_INLINE Tile at(int64_t step) const { return {0, first_token + step * stride, width}; }
};

// Threads divide the columns in units of kLine: by default, whole cache lines of flags. A column is
// thus always in a vector, or always in the tail.
template <int64_t kLine = 64, class Body>
void for_each_strip(Context& context, const Rows& rows, Body body) {
  const int64_t lines = ceil_div(rows.columns, kLine);
  in_parallel(context, rows.count * lines, rows.length * kLine, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t row = begin / lines;
      const int64_t column = begin % lines * kLine;
      const int width = lesser(lesser(kTile, (end - begin) * kLine), rows.columns - column);
      body(Strip{row * rows.columns + column, row * rows.length * rows.columns + column,
                 rows.columns, width});
      begin += ceil_div(width, kLine);
    }
  });
}

}  // namespace rlhf::RLHF_ISA
