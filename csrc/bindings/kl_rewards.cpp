#include "bindings/call.h"

namespace rlhf::bindings {
namespace {

std::tuple<Tensor, Tensor> kl_rewards(Tensor scores, Tensor logprobs, Tensor ref_logprobs,
                                      MaybeTensor mask, MaybeTensor cu_seqlens,
                                      MaybeTensor truncated, int64_t estimator, MaybeTensor beta,
                                      std::optional<double> number) {
  Call call(logprobs);
  KlRewardsArgs args{};
  args.rows = call.rows(cu_seqlens);
  args.logprobs = call.per_token("logprobs", logprobs);
  args.ref_logprobs = call.per_token("ref_logprobs", ref_logprobs);
  args.mask = call.per_token("mask", mask, Kind::kFlag);
  args.scores = call.per_row("scores", scores);
  args.truncated = call.per_row("truncated", truncated, Kind::kFlag);
  args.estimator = option<Estimator>("estimator", estimator);
  args.beta = call.coefficient("beta", beta, number.value_or(0));
  args.compute = call.compute();

  std::tuple results{call.per_token_output(args.rewards), call.per_row_output(args.kl)};
  if (args.rows.count > 0) call.kernels.kl_rewards(args, call);
  call.finish();
  return results;
}

}  // namespace

void add_kl_rewards(const Registry& registry) {
  registry.add("kl_rewards",
               "(Tensor scores, Tensor logprobs, Tensor ref_logprobs, Tensor? mask, "
               "Tensor? cu_seqlens, Tensor? truncated, int estimator, Tensor? beta, float? number) "
               "-> (Tensor, Tensor)",
               TORCH_BOX(&kl_rewards));
}

}  // namespace rlhf::bindings
