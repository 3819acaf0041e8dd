// The output layer's products, for only the rows of its weight that each position names.
#pragma once

#include "common/rows.h"

namespace rlhf {

// A contiguous matrix, of which indices choose rows. An index outside it chooses none.
struct Table {
  Operand data;
  int64_t count;

  RLHF_INLINE bool has(int64_t row) const { return row >= 0 && row < count; }
};

// logits[n, m] = hidden[n] . weight[ids[n, m]] + bias[ids[n, m]], or 0.
struct RowDotsArgs {
  Dtype compute;
  Rows rows;  // Of `hidden`.
  Operand hidden, bias, ids;
  Table weight;
  int64_t ids_each;
  Output logits;

  RLHF_INLINE void finish(int64_t entry, int64_t id, double dot) const {
    logits.set(entry, weight.has(id) && bias ? dot + bias.real(id) : dot);
  }
};

// sums[r] = the sum of factors[j] * table[indices[j]], for j in r's span of `entries`. It is a
// sparse matrix in CSR form times a dense one, and gives both of the gradients of the above.
struct RowSumsArgs {
  Dtype compute;
  Rows rows;  // Of `sums`.
  Rows entries;
  Operand factors, indices;
  Table table;
  Output sums;

  // Calls body(factor, the distance from `row` to the table's row, in elements), in order. A row
  // whose factor is 0 is not read.
  template <class T, class Body>
  RLHF_INLINE void for_each_entry(int64_t row, Body body) const {
    const Span span = entries.span(row);
    for (int64_t j = span.begin; j < span.end; ++j) {
      const T factor = static_cast<T>(factors.real(j));
      const int64_t index = indices.integer(j);
      if (factor != 0 && table.has(index)) body(factor, (index - row) * rows.length);
    }
  }
};

}  // namespace rlhf
