// The CUDA launchers. See Kernels for what each does.
#pragma once

#include "common/kernels.h"

namespace rlhf::cuda {

void gae(const ScanArgs&, Context&);
void rollout_gae(const ScanArgs&, Context&);
void whiten(const WhitenArgs&, Context&);
void moments(const WhitenArgs&, Moments*, Context&);
void kl_rewards(const KlRewardsArgs&, Context&);
void loss(const Formula&, const LossArgs&, Context&);
void loss_backward(const LossGradientArgs&, Context&);
void vocabulary(const VocabularyArgs&, Context&);
void vocabulary_backward(const VocabularyArgs&, Context&);
void reject_bad_offsets(const Rows&, const Outputs&, Context&);

// Why the current device cannot run these kernels, or null if it can.
const char* probe();

inline constexpr Kernels kKernels = {gae,
                                     rollout_gae,
                                     whiten,
                                     moments,
                                     kl_rewards,
                                     loss,
                                     loss_backward,
                                     vocabulary,
                                     vocabulary_backward,
                                     reject_bad_offsets};

}  // namespace rlhf::cuda
