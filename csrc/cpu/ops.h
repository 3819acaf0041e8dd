// The CPU kernels of one instruction set. See Kernels for what each does.
#pragma once

#include "common/kernels.h"

namespace rlhf::RLHF_ISA {

void gae(const ScanArgs&, Context&);
void rollout_gae(const ScanArgs&, Context&);
void whiten(const WhitenArgs&, Context&);
void moments(const WhitenArgs&, Moments*, Context&);
void kl_rewards(const KlRewardsArgs&, Context&);
void loss(const Formula&, const LossArgs&, Context&);
void loss_backward(const LossGradientArgs&, Context&);
void vocabulary(const VocabularyArgs&, Context&);
void vocabulary_backward(const VocabularyArgs&, Context&);

}  // namespace rlhf::RLHF_ISA
