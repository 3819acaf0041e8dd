// The scans: advantages, returns and reverse_scan.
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

ScanArgs read_rollout(Call& call, const Tensor& rewards, const Tensor& values,
                      const Tensor& terminated, const MaybeTensor& truncated, int64_t dim,
                      double gamma, double lam) {
  ScanArgs args{};
  args.rows = call.rows_along(dim);
  args.gamma = gamma;
  args.lam = lam;
  args.rewards = call.per_token("rewards", rewards);
  args.values = call.per_token("values", values);
  args.terminated = call.per_token("terminated", terminated, Kind::kFlag);
  args.truncated = call.per_token("truncated", truncated, Kind::kFlag);
  return args;
}

Pair scan_rollout(Call& call, ScanArgs& args, void (*kernel)(const ScanArgs&, Context&)) {
  args.compute = call.compute();
  Pair results{call.per_token_output(args.advantages), call.per_token_output(args.returns)};
  if (args.rows.tokens > 0) kernel(args, call);
  return results;
}

Pair rollout_gae(Tensor rewards, Tensor values, Tensor next_values, Tensor terminated,
                 MaybeTensor truncated, int64_t dim, double gamma, double lam) {
  Call call(rewards);
  ScanArgs args = read_rollout(call, rewards, values, terminated, truncated, dim, gamma, lam);
  if (call.is_per_token(next_values)) {
    args.next_values = call.per_token("next_values", next_values);
  } else {
    args.final_values = call.per_row("next_values", next_values);
  }
  return scan_rollout(call, args, call.kernels.rollout_gae);
}

Pair vtrace(Tensor rewards, Tensor values, Tensor next_values, Tensor terminated,
            MaybeTensor truncated, int64_t dim, double gamma, double lam, MaybeTensor gammas,
            MaybeTensor lams, MaybeTensor log_ratios, double max_rho, double max_c,
            double max_advantage_rho) {
  Call call(rewards);
  ScanArgs args = read_rollout(call, rewards, values, terminated, truncated, dim, gamma, lam);
  args.next_values = call.per_token("next_values", next_values);
  args.step_gammas = call.per_token("gamma", gammas);
  args.step_lams = call.per_token("lam", lams);
  args.log_ratios = call.per_token("log_ratios", log_ratios);
  args.max_rho = max_rho;
  args.max_c = max_c;
  args.max_advantage_rho = max_advantage_rho;
  return scan_rollout(call, args, call.kernels.vtrace);
}

Tensor reverse_scan(Tensor terms, Tensor factors, int64_t dim) {
  Call call(terms);
  ScanArgs args{};
  args.rows = call.rows_along(dim);
  args.rewards = call.per_token("terms", terms);
  args.step_gammas = call.per_token("factors", factors);
  args.compute = call.compute();
  Tensor z = call.per_token_output(args.returns);
  if (args.rows.tokens > 0) call.kernels.reverse_scan(args, call);
  return z;
}

// The gradients of the terms and of the factors. Without `z` the second is empty.
Pair reverse_scan_backward(Tensor upstream, Tensor factors, MaybeTensor z, int64_t dim) {
  Call call(upstream);
  ScanArgs args{};
  args.rows = call.rows_along(dim);
  args.rewards = call.per_token("upstream", upstream);
  args.step_gammas = call.per_token("factors", factors);
  Operand& next_z = args.next_values = call.per_token("z", z);
  // It begins one step on. The kernels read none of it at a sequence's last step.
  if (next_z) next_z.data = next_z.as<char>() + args.rows.columns * size_of(next_z.dtype);
  args.compute = call.compute();
  Output none;
  Pair results{call.per_token_output(args.returns),
               z ? call.per_token_output(args.advantages) : call.vector(none, 0, args.compute)};
  if (args.rows.tokens > 0) call.kernels.reverse_scan_backward(args, call);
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
  const std::string rollout =
      "(Tensor rewards, Tensor values, Tensor next_values, Tensor terminated, Tensor? truncated, "
      "int dim, float gamma, float lam";
  registry.add("rollout_gae", rollout + ") -> (Tensor, Tensor)", TORCH_BOX(&rollout_gae));
  registry.add("vtrace",
               rollout +
                   ", Tensor? gammas, Tensor? lams, Tensor? log_ratios, float max_rho, float "
                   "max_c, float max_advantage_rho) -> (Tensor, Tensor)",
               TORCH_BOX(&vtrace));
  registry.add("reverse_scan", "(Tensor terms, Tensor factors, int dim) -> Tensor",
               TORCH_BOX(&reverse_scan));
  registry.add("reverse_scan_backward",
               "(Tensor upstream, Tensor factors, Tensor? z, int dim) -> (Tensor, Tensor)",
               TORCH_BOX(&reverse_scan_backward));
}

}  // namespace rlhf::bindings
