#include "cpu/ops.h"

namespace rlhf::RLHF_ISA {

// Constant data: no code of this instruction set runs before the processor is known to have it.
extern constexpr Kernels kKernels = {
    gae,        rollout_gae,         whiten, moments, kl_rewards, loss, loss_backward,
    vocabulary, vocabulary_backward, nullptr};

}  // namespace rlhf::RLHF_ISA
