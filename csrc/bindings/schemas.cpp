// The private ops under torch.ops.rlhf_ext. Options travel as integers, and "none" as infinity.
#include <string>

#include "bindings/backend.h"

namespace rlhf::bindings {
namespace {

// The plain op gives the loss and any statistics. NAME_training adds what loss_backward takes: the
// scales, and the slopes unless they are all 1.
void define_loss(Library& library, const std::string& name, const std::string& own,
                 const char* plain, const char* training) {
  const std::string arguments =
      "(" + own +
      ", Tensor? mask, Tensor? cu_seqlens, int reduction, Tensor? normalizer, float? number) -> ";
  library.def((name + arguments + plain).c_str());
  library.def((name + "_training" + arguments + training).c_str());
}

}  // namespace

void define_ops(Library& library) {
  const std::string responses =
      "(Tensor rewards, Tensor values, Tensor? mask, Tensor? cu_seqlens, Tensor? truncated, "
      "Tensor? bootstrap_values, float gamma, Tensor? lams, float lam)";
  library.def(("gae" + responses + " -> (Tensor, Tensor)").c_str());
  library.def(("lambda_returns" + responses + " -> Tensor").c_str());
  library.def(
      "discounted_returns(Tensor rewards, Tensor? mask, Tensor? cu_seqlens, float gamma) -> "
      "Tensor");
  library.def(
      "rollout_gae(Tensor rewards, Tensor values, Tensor next_values, Tensor terminated, "
      "Tensor? truncated, int dim, float gamma, float lam) -> (Tensor, Tensor)");
  library.def(
      "whiten(Tensor x, Tensor? mask, Tensor? moments, int? dim, bool keep_mean, float correction, "
      "float eps) -> Tensor");
  library.def("moments(Tensor x, Tensor? mask) -> Tensor");
  library.def(
      "kl_rewards(Tensor scores, Tensor logprobs, Tensor ref_logprobs, Tensor? mask, "
      "Tensor? cu_seqlens, Tensor? truncated, int estimator, Tensor? beta, float? number) "
      "-> (Tensor, Tensor)");

  const char* two = "(Tensor, Tensor)";
  const char* three = "(Tensor, Tensor, Tensor)";
  const char* four = "(Tensor, Tensor, Tensor, Tensor)";
  define_loss(library, "masked_kl",
              "Tensor logprobs, Tensor ref_logprobs, int estimator, int? gradient, float clamp",
              "Tensor", three);
  define_loss(library, "ppo_loss",
              "Tensor logprobs, Tensor old_logprobs, Tensor advantages, Tensor? weights, "
              "float clip, float clip_high, float dual_clip",
              two, four);
  define_loss(library, "value_loss", "Tensor values, Tensor old_values, Tensor returns, float clip",
              two, four);
  define_loss(library, "masked_reduce", "Tensor x", "Tensor", two);
  library.def(
      "loss_backward(Tensor first, Tensor? mask, Tensor? cu_seqlens, int reduction, "
      "Tensor upstream, Tensor scales, Tensor? slopes=None) -> Tensor");

  // Forward's last output is `saved`, which backward takes with a gradient for each other output.
  const std::string tokens = " logits, Tensor tokens, Tensor? mask, float temperature";
  const std::string gradients = ", Tensor saved, Tensor? of_logprobs, Tensor? of_entropy)";
  library.def(("token_logprobs(Tensor" + tokens + ") -> (Tensor, Tensor, Tensor)").c_str());
  library.def(("token_logprobs_backward(Tensor" + tokens + gradients + " -> Tensor").c_str());
  // Overwrites the logits with their gradient; for those that linear_logprobs made itself.
  library.def(("token_logprobs_backward_(Tensor(a!)" + tokens + gradients + " -> ()").c_str());
  const std::string pair = "(Tensor logits, Tensor ref_logits, Tensor? mask, float temperature";
  library.def(("exact_kl" + pair + ") -> (Tensor, Tensor)").c_str());
  library.def(("exact_kl_backward" + pair + ", Tensor saved, Tensor? of_kl) -> Tensor").c_str());
}

}  // namespace rlhf::bindings
