// What a back end offers the bindings, and what it may ask of them. No kernel sees torch.
#pragma once

#include <variant>

#include "math/cispo_loss.h"
#include "math/decode_attention.h"
#include "math/dppo_loss.h"
#include "math/few_rows.h"
#include "math/gae.h"
#include "math/groups.h"
#include "math/importance_weights.h"
#include "math/jsd.h"
#include "math/kl_rewards.h"
#include "math/masked_kl.h"
#include "math/masked_reduce.h"
#include "math/named_rows.h"
#include "math/ppo_loss.h"
#include "math/sampling.h"
#include "math/sapo_loss.h"
#include "math/token_logprobs.h"
#include "math/traces.h"
#include "math/value_loss.h"
#include "math/whiten.h"

namespace rlhf {

// What a kernel may ask of the call that it runs in.
class Context {
 public:
  using Task = void (*)(int64_t begin, int64_t end, void* state);

  // Uninitialised memory on the call's device, private to the call.
  template <class T>
  __attribute__((always_inline)) T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

  // CPU only: runs `task` over [0, count) on torch's threads, `grain` or more to a thread.
  virtual void parallel_for(int64_t count, int64_t grain, Task task, void* state) = 0;

  // CUDA only.
  int device = 0;
  void* stream = nullptr;

 protected:
  ~Context() = default;
  virtual void* allocate(int64_t bytes) = 0;
};

// Every per-token loss. The `loss` kernel is compiled for each.
using Formula = std::variant<MaskedKl, WeightedKl, PpoLoss, GspoLoss, CispoLoss, SapoLoss, DppoLoss,
                             ValueLoss, MaskedReduce, ImportanceWeights>;

// Calls body(the formula held, a zero of the compute type).
template <class Body>
inline void with_formula(const Formula& formula, Dtype compute, Body body) {
  const auto typed = [&](const auto& held) {
    with_compute_type(compute, [&](auto zero) { body(held, zero); });
  };
  const MaskedKl* kl = std::get_if<MaskedKl>(&formula);
  if (kl && kl->estimator == Estimator::kK3 && kl->gradient == Estimator::kK3) {
    return typed(MaskedK3{*kl});
  }
  const PpoLoss* ppo = std::get_if<PpoLoss>(&formula);
  if (ppo && ppo->dual_clip == INFINITY) return typed(SingleClipLoss{*ppo});
  std::visit(typed, formula);
}

// Calls body(the formula over the vocabulary). The two directions of the KL share their forward.
template <bool kBackward, class Body>
inline void with_formula(VocabularyFormula formula, Body body) {
  if (formula == VocabularyFormula::kTokenLogprobs) return body(TokenLogprobs{});
  if (formula == VocabularyFormula::kJsd) return body(Jsd{});
  if constexpr (kBackward) {
    if (formula == VocabularyFormula::kForwardKl) return body(ForwardKl{});
  }
  body(Kl{});
}

// The outputs of one call; the unused entries are empty.
struct Outputs {
  static constexpr int kMost = 4;
  Output at[kMost];
};

// The kernels that every back end has, as X(name, parameters). `gae` also serves lambda_returns and
// discounted_returns, and `vtrace` also rollout_gae with a discount for each step. `moments` gives
// one row's statistics alone. `vocabulary` is token_logprobs, or a divergence.
#define RLHF_KERNELS(X)                                       \
  X(gae, (const ScanArgs&, Context&))                         \
  X(rollout_gae, (const ScanArgs&, Context&))                 \
  X(vtrace, (const ScanArgs&, Context&))                      \
  X(reverse_scan, (const ScanArgs&, Context&))                \
  X(reverse_scan_backward, (const ScanArgs&, Context&))       \
  X(group_advantages, (const GroupArgs&, Context&))           \
  X(whiten, (const WhitenArgs&, Context&))                    \
  X(moments, (const WhitenArgs&, Moments*, Context&))         \
  X(kl_rewards, (const KlRewardsArgs&, Context&))             \
  X(loss, (const Formula&, const LossArgs&, Context&))        \
  X(loss_backward, (const LossGradientArgs&, Context&))       \
  X(row_dots, (const RowDotsArgs&, Context&))                 \
  X(row_sums, (const RowSumsArgs&, Context&))                 \
  X(sample_tokens, (const SamplingArgs&, Context&))           \
  X(decode_attention, (const DecodeAttentionArgs&, Context&)) \
  X(vocabulary, (const VocabularyArgs&, Context&))            \
  X(vocabulary_backward, (const VocabularyArgs&, Context&))

#define RLHF_DECLARE_KERNEL(name, parameters) void name parameters;
#define RLHF_KERNEL_FIELD(name, parameters) void(*name) parameters;
#define RLHF_KERNEL_ENTRY(name, parameters) name,

// One back end's kernels.
struct Kernels {
  RLHF_KERNELS(RLHF_KERNEL_FIELD)
  // Fills the outputs with NaN if the offsets are out of order. Null where the CPU can look.
  void (*reject_bad_offsets)(const Rows&, const Outputs&, Context&);
  // Null on CUDA, where cuBLAS serves.
  void (*few_rows_linear)(const FewRowsArgs&, Context&);
};

}  // namespace rlhf
