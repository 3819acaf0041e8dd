// The CPU kernels of one instruction set. See RLHF_KERNELS for what each does.
#pragma once

#include "common/kernels.h"

namespace rlhf::RLHF_ISA {

RLHF_KERNELS(RLHF_DECLARE_KERNEL)
void few_rows_linear(const FewRowsArgs&, Context&);

}  // namespace rlhf::RLHF_ISA
