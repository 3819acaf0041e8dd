// gae, lambda_returns, discounted_returns and rollout_gae.
#include "bindings/call.h"

namespace rlhf::bindings {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

void check_lams(const Operand& lams, int64_t count) {
  for (int64_t row = 0; row < count; ++row) {
    const double lam = lams.real(row);
    if (lam >= 0 && lam <= 1) continue;
    reject("lam",
           "must be in [0, 1], got " + std::to_string(lam) + " for row " + std::to_string(row));
  }
}

// The advantages are left out unless kAdvantages.
template <bool kAdvantages>
auto scan_responses(const Tensor& rewards, const MaybeTensor& values, const MaybeTensor& mask,
                    const MaybeTensor& cu_seqlens, const MaybeTensor& truncated,
                    const MaybeTensor& bootstrap_values, double gamma, const MaybeTensor& lams,
                    double lam) {
  Call call(rewards);
  ScanArgs args{};
  args.rows = call.rows(cu_seqlens);
  args.gamma = gamma;
  args.lam = lam;
  args.rewards = call.per_token("rewards", rewards);
  args.values = call.per_token("values", values);
  args.mask = call.per_token("mask", mask, Kind::kFlag);
  args.lams = call.per_row("lam", lams);
  args.final_values = call.per_row("bootstrap_values", bootstrap_values);
  args.bootstrapped = call.per_row("truncated", truncated, Kind::kFlag);
  args.compute = call.compute();
  if (args.lams && call.on_host()) check_lams(args.lams, args.rows.count);

  MaybeTensor advantages;
  if (kAdvantages) advantages = call.per_token_output(args.advantages);
  Tensor returns = call.per_token_output(args.returns);
  if (args.rows.tokens > 0 && args.rows.count > 0) call.kernels.gae(args, call);
  call.finish();
  if constexpr (kAdvantages) {
    return Pair(*advantages, returns);
  } else {
    return returns;
  }
}

template <bool kAdvantages>
std::conditional_t<kAdvantages, Pair, Tensor> gae(Tensor rewards, Tensor values, MaybeTensor mask,
                                                  MaybeTensor cu_seqlens, MaybeTensor truncated,
                                                  MaybeTensor bootstrap_values, double gamma,
                                                  MaybeTensor lams, double lam) {
  return scan_responses<kAdvantages>(rewards, values, mask, cu_seqlens, truncated, bootstrap_values,
                                     gamma, lams, lam);
}

// The lambda-return with no critic and lam = 1.
Tensor discounted_returns(Tensor rewards, MaybeTensor mask, MaybeTensor cu_seqlens, double gamma) {
  return scan_responses<false>(rewards, {}, mask, cu_seqlens, {}, {}, gamma, {}, 1);
}

Pair rollout_gae(Tensor rewards, Tensor values, Tensor next_values, Tensor terminated,
                 MaybeTensor truncated, int64_t dim, double gamma, double lam) {
  Call call(rewards);
  ScanArgs args{};
  args.rows = call.rows_along(dim);
  args.gamma = gamma;
  args.lam = lam;
  args.rewards = call.per_token("rewards", rewards);
  args.values = call.per_token("values", values);
  if (call.is_per_token(next_values)) {
    args.next_values = call.per_token("next_values", next_values);
  } else {
    args.final_values = call.per_row("next_values", next_values);
  }
  args.terminated = call.per_token("terminated", terminated, Kind::kFlag);
  args.truncated = call.per_token("truncated", truncated, Kind::kFlag);
  args.compute = call.compute();

  Pair results{call.per_token_output(args.advantages), call.per_token_output(args.returns)};
  if (args.rows.tokens > 0) call.kernels.rollout_gae(args, call);
  return results;
}

}  // namespace

void add_advantages(const Registry& registry) {
  const std::string responses =
      "(Tensor rewards, Tensor values, Tensor? mask, Tensor? cu_seqlens, Tensor? truncated, "
      "Tensor? bootstrap_values, float gamma, Tensor? lams, float lam)";
  registry.add("gae", responses + " -> (Tensor, Tensor)", TORCH_BOX(&gae<true>));
  registry.add("lambda_returns", responses + " -> Tensor", TORCH_BOX(&gae<false>));
  registry.add("discounted_returns",
               "(Tensor rewards, Tensor? mask, Tensor? cu_seqlens, float gamma) -> Tensor",
               TORCH_BOX(&discounted_returns));
  registry.add("rollout_gae",
               "(Tensor rewards, Tensor values, Tensor next_values, Tensor terminated, "
               "Tensor? truncated, int dim, float gamma, float lam) -> (Tensor, Tensor)",
               TORCH_BOX(&rollout_gae));
}

}  // namespace rlhf::bindings
