// A linear layer on a few rows, as in one step of decoding. Only CPUs have this kernel.
#pragma once

#include "common/operand.h"

namespace rlhf {

// output = inputs @ weight.T + bias, added up in float32 whatever the operands' types.
struct FewRowsArgs {
  int64_t rows, depth, columns;
  Operand inputs;      // [rows, depth]
  Operand weight;      // [columns, depth]
  bool is_transposed;  // The weight is stored as [depth, columns], as in GPT-2's Conv1D.
  Operand bias;        // [columns], optional.
  Output output;       // [rows, columns]
};

}  // namespace rlhf
