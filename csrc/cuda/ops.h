// The CUDA launchers. See RLHF_KERNELS for what each does.
#pragma once

#include "common/kernels.h"

namespace rlhf::cuda {

RLHF_KERNELS(RLHF_DECLARE_KERNEL)
void reject_bad_offsets(const Rows&, const Outputs&, Context&);

// Why the current device cannot run these kernels, or null if it can.
const char* probe();

inline constexpr Kernels kKernels = {RLHF_KERNELS(RLHF_KERNEL_ENTRY) reject_bad_offsets, nullptr};

}  // namespace rlhf::cuda
