// masked_kl, ppo_loss, value_loss and masked_reduce. Each says how to read its own arguments, and
// Loss makes a forward and a backward op of that.
#include "bindings/call.h"

namespace rlhf::bindings {
namespace {

using Inputs = LossInput[kMostInputs];

MaskedKl masked_kl(Call& call, Inputs& inputs, Tensor logprobs, Tensor ref_logprobs,
                   int64_t estimator, std::optional<int64_t> gradient, double clamp) {
  inputs[0].tokens = call.per_token("logprobs", logprobs);
  inputs[1].tokens = call.per_token("ref_logprobs", ref_logprobs);
  return {option<Estimator>("estimator", estimator),
          option<Estimator>("gradient", gradient.value_or(estimator)), clamp,
          gradient ? INFINITY : clamp};
}

PpoLoss ppo_loss(Call& call, Inputs& inputs, Tensor logprobs, Tensor old_logprobs,
                 Tensor advantages, MaybeTensor weights, double clip, double clip_high,
                 double dual_clip) {
  inputs[0].tokens = call.per_token("logprobs", logprobs);
  inputs[1].tokens = call.per_token("old_logprobs", old_logprobs);
  if (call.is_per_token(advantages)) {
    inputs[2].tokens = call.per_token("advantages", advantages);
  } else {
    inputs[2].per_row = call.per_row("advantages", advantages);
  }
  inputs[3].tokens = call.per_token("weights", weights);
  return {1 - clip, 1 + clip_high, dual_clip};
}

ValueLoss value_loss(Call& call, Inputs& inputs, Tensor values, Tensor old_values, Tensor returns,
                     double clip) {
  inputs[0].tokens = call.per_token("values", values);
  inputs[1].tokens = call.per_token("old_values", old_values);
  inputs[2].tokens = call.per_token("returns", returns);
  return {clip};
}

MaskedReduce masked_reduce(Call& call, Inputs& inputs, Tensor x) {
  inputs[0].tokens = call.per_token("x", x);
  return {};
}

LossArgs read_rows(Call& call, const MaybeTensor& mask, const MaybeTensor& cu_seqlens,
                   int64_t reduction) {
  LossArgs args{};
  args.rows = call.rows(cu_seqlens);
  args.mask = call.per_token("mask", mask, Kind::kFlag);
  args.reduction = option<Reduction>("reduction", reduction);
  return args;
}

int64_t scales_size(const LossArgs& args) { return 1 + (args.weighs_rows() ? args.rows.count : 0); }

// Where rows do not matter, one long row keeps every lane busy however short they are.
void join_rows(LossArgs& args) {
  bool matter = args.counts_rows() || args.mask.gap != 0 || args.upstream.gap != 0;
  for (const LossInput& input : args.inputs)
    matter = matter || input.per_row || input.tokens.gap != 0;
  if (!matter) args.rows = Rows::single(args.rows.tokens);
}

template <auto kRead>
struct Loss;

template <class F, class... Own, F (*kRead)(Call&, Inputs&, Tensor, Own...)>
struct Loss<kRead> {
  static std::tuple<Tensor, Tensor, Tensor> forward(Tensor first, Own... own, MaybeTensor mask,
                                                    MaybeTensor cu_seqlens, int64_t reduction,
                                                    MaybeTensor normalizer,
                                                    std::optional<double> number) {
    Call call(first);
    LossArgs args = read_rows(call, mask, cu_seqlens, reduction);
    const F formula = kRead(call, args.inputs, first, own...);
    args.has_normalizer = normalizer || number;
    args.normalizer = call.coefficient("normalizer", normalizer, number.value_or(0));
    args.compute = call.compute();

    const int64_t stats_count = 1 + F::kStats;
    const int64_t scales_count = scales_size(args);
    Output scales;
    std::tuple results{args.per_token() ? call.per_token_output(args.loss)
                                        : call.output(args.loss, {}, args.compute),
                       call.output(args.stats, Shape(&stats_count, 1), args.compute),
                       call.output(scales, Shape(&scales_count, 1), Dtype::kFloat64)};
    args.scales = scales.as<double>();
    join_rows(args);
    call.kernels.loss(formula, args, call);
    call.finish();
    return results;
  }

  static Tensor backward(Tensor first, Own... own, MaybeTensor mask, MaybeTensor cu_seqlens,
                         int64_t reduction, Tensor scales, Tensor upstream) {
    Call call(first);
    LossArgs args = read_rows(call, mask, cu_seqlens, reduction);
    const F formula = kRead(call, args.inputs, first, own...);
    const Operand saved = call.contiguous("scales", scales, Kind::kNumber, scales_size(args));
    if (saved.dtype != Dtype::kFloat64) reject("scales", "must be float64");
    args.scales = const_cast<double*>(saved.as<double>());
    args.upstream = args.per_token() ? call.per_token("upstream", upstream)
                                     : call.contiguous("upstream", upstream, Kind::kReal, 1);
    args.compute = call.compute();

    Tensor gradient = call.output(args.gradient, first.sizes(), args.inputs[0].tokens.dtype);
    join_rows(args);
    if (args.rows.tokens > 0 && args.rows.count > 0)
      call.kernels.loss_backward(formula, args, call);
    call.finish();
    return gradient;
  }

  static void implement(Library& library, const std::string& name) {
    library.impl(name.c_str(), TORCH_BOX(&forward));
    library.impl((name + "_backward").c_str(), TORCH_BOX(&backward));
  }
};

}  // namespace

void implement_losses(Library& library) {
  Loss<&masked_kl>::implement(library, "masked_kl");
  Loss<&ppo_loss>::implement(library, "ppo_loss");
  Loss<&value_loss>::implement(library, "value_loss");
  Loss<&masked_reduce>::implement(library, "masked_reduce");
}

}  // namespace rlhf::bindings
