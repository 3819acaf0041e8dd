#include "cpu/ops.h"

namespace rlhf::RLHF_ISA {

// Constant data: no code of this instruction set runs before the processor is known to have it.
extern constexpr Kernels kKernels = {RLHF_KERNELS(RLHF_KERNEL_ENTRY) nullptr, few_rows_linear};

}  // namespace rlhf::RLHF_ISA
