// The per-token losses. Each has a reader, which turns its own arguments into its formula, and Loss
// makes two ops of that: one to evaluate and one to train. They share one backward.
#include <algorithm>

#include "bindings/call.h"

namespace rlhf::bindings {
namespace {

MaskedKl masked_kl(Call& call, LossArgs& args, const Tensor& logprobs, Tensor ref_logprobs,
                   int64_t estimator, std::optional<int64_t> gradient, double clamp) {
  args.inputs[0].tokens = call.per_token("logprobs", logprobs);
  args.inputs[1].tokens = call.per_token("ref_logprobs", ref_logprobs);
  return {option<Estimator>("estimator", estimator),
          option<Estimator>("gradient", gradient.value_or(estimator)), clamp,
          gradient ? INFINITY : clamp};
}

WeightedKl weighted_kl(Call& call, LossArgs& args, const Tensor& logprobs, Tensor ref_logprobs,
                       Tensor old_logprobs, int64_t estimator, std::optional<int64_t> gradient,
                       double clamp) {
  args.inputs[2].tokens = call.per_token("old_logprobs", old_logprobs);
  return {masked_kl(call, args, logprobs, ref_logprobs, estimator, gradient, clamp)};
}

LossInput per_token_or_row(Call& call, const char* name, const MaybeTensor& tensor) {
  if (tensor && !call.is_per_token(*tensor)) return {{}, call.per_row(name, tensor)};
  return {call.per_token(name, tensor), {}};
}

void read_policy(Call& call, LossArgs& args, const Tensor& logprobs, const Tensor& old_logprobs,
                 const Tensor& advantages, const MaybeTensor& weights) {
  args.inputs[0].tokens = call.per_token("logprobs", logprobs);
  args.inputs[1].tokens = call.per_token("old_logprobs", old_logprobs);
  args.inputs[2] = per_token_or_row(call, "advantages", advantages);
  args.inputs[3] = per_token_or_row(call, "weights", weights);
}

// Each row's ratio of the first two inputs, in a pass of its own. It comes after all are read.
Operand row_ratios(Call& call, const LossArgs& loss, RowResult result) {
  if (loss.rows.count == 0) return {};
  KlRewardsArgs args{};
  args.compute = call.compute();
  args.rows = loss.rows;
  args.logprobs = loss.inputs[0].tokens;
  args.ref_logprobs = loss.inputs[1].tokens;
  args.mask = loss.mask;
  args.estimator = Estimator::kK1;
  args.row_result = result;
  args.kl = {call.scratch<double>(loss.rows.count), loss.rows.count, args.compute};
  call.kernels.kl_rewards(args, call);
  return {args.kl.data, 0, args.compute};
}

PpoLoss ppo_loss(Call& call, LossArgs& args, const Tensor& logprobs, Tensor old_logprobs,
                 Tensor advantages, MaybeTensor weights, double clip, double clip_high,
                 double dual_clip) {
  read_policy(call, args, logprobs, old_logprobs, advantages, weights);
  return {{1 - clip, 1 + clip_high}, dual_clip};
}

GspoLoss gspo_loss(Call& call, LossArgs& args, const Tensor& logprobs, Tensor old_logprobs,
                   Tensor advantages, MaybeTensor weights, double clip, double clip_high) {
  read_policy(call, args, logprobs, old_logprobs, advantages, weights);
  args.inputs[4].per_row = row_ratios(call, args, RowResult::kExpOfMean);
  return {{}, {1 - clip, 1 + clip_high}};
}

CispoLoss cispo_loss(Call& call, LossArgs& args, const Tensor& logprobs, Tensor old_logprobs,
                     Tensor advantages, MaybeTensor weights, double min_ratio, double max_ratio) {
  read_policy(call, args, logprobs, old_logprobs, advantages, weights);
  return {{}, min_ratio, max_ratio};
}

SapoLoss sapo_loss(Call& call, LossArgs& args, const Tensor& logprobs, Tensor old_logprobs,
                   Tensor advantages, MaybeTensor weights, double tau_positive,
                   double tau_negative) {
  read_policy(call, args, logprobs, old_logprobs, advantages, weights);
  return {{}, {tau_positive}, {tau_negative}};
}

DppoLoss dppo_loss(Call& call, LossArgs& args, const Tensor& logprobs, Tensor old_logprobs,
                   Tensor advantages, MaybeTensor weights, double clip, double clip_high,
                   double max_ratio, int64_t divergence) {
  read_policy(call, args, logprobs, old_logprobs, advantages, weights);
  return {{}, clip, clip_high, max_ratio, option<Divergence>("divergence", divergence)};
}

ValueLoss value_loss(Call& call, LossArgs& args, const Tensor& values, Tensor old_values,
                     Tensor returns, double clip) {
  args.inputs[0].tokens = call.per_token("values", values);
  args.inputs[1].tokens = call.per_token("old_values", old_values);
  args.inputs[2].tokens = call.per_token("returns", returns);
  return {clip};
}

MaskedReduce masked_reduce(Call& call, LossArgs& args, const Tensor& x) {
  args.inputs[0].tokens = call.per_token("x", x);
  return {};
}

ImportanceWeights importance_weights(Call& call, LossArgs& args, const Tensor& logprobs,
                                     Tensor sampler_logprobs, int64_t index, double min_ratio,
                                     double max_ratio, bool drops) {
  args.inputs[0].tokens = call.per_token("logprobs", logprobs);
  args.inputs[1].tokens = call.per_token("sampler_logprobs", sampler_logprobs);
  const Level level = option<Level>("level", index);
  if (level != Level::kToken) {
    const auto result = level == Level::kSequence ? RowResult::kExpOfSum : RowResult::kExpOfMean;
    args.inputs[2].per_row = row_ratios(call, args, result);
  }
  return {min_ratio, max_ratio, level != Level::kToken, drops};
}

Reducing read_rows(Call& call, const MaybeTensor& mask, const MaybeTensor& cu_seqlens,
                   int64_t reduction) {
  Reducing args{};
  args.rows = call.rows(cu_seqlens);
  args.mask = call.per_token("mask", mask, Kind::kFlag);
  args.reduction = option<Reduction>("reduction", reduction);
  return args;
}

int64_t scales_size(const Reducing& args) { return 1 + (args.weighs_rows() ? args.rows.count : 0); }

// Where rows do not matter, one long row keeps every lane busy however short they are.
void join_rows(Reducing& args, bool inputs_have_rows) {
  if (!inputs_have_rows && !args.counts_rows() && args.mask.gap == 0) {
    args.rows = Rows::single(args.rows.tokens);
  }
}

// A tuple of what `make` returns, or an empty one.
template <bool kWanted, class Make>
auto only_if(Make make) {
  if constexpr (kWanted) {
    return std::tuple{make()};
  } else {
    return std::tuple{};
  }
}

template <auto kRead>
struct Loss;

template <class F, class... Own, F (*kRead)(Call&, LossArgs&, const Tensor&, Own...)>
struct Loss<kRead> {
  static constexpr bool kHasDerivatives = !std::is_same_v<F, MaskedReduce>;  // Its are all 1.

  // Every tensor returned costs a microsecond, so each form returns only those it has a use for.
  template <bool kTraining>
  static auto forward(Tensor first, Own... own, MaybeTensor mask, MaybeTensor cu_seqlens,
                      int64_t reduction, MaybeTensor normalizer, std::optional<double> number) {
    Call call(first);
    LossArgs args{};
    static_cast<Reducing&>(args) = read_rows(call, mask, cu_seqlens, reduction);
    const F formula = kRead(call, args, first, own...);
    if (args.per_row() && !std::is_same_v<F, MaskedReduce>) reject("reduction", "is unknown");
    args.has_normalizer = normalizer || number;
    args.normalizer = call.coefficient("normalizer", normalizer, number.value_or(0));
    args.compute = call.compute();

    Tensor loss = args.per_token() ? call.per_token_output(args.loss)
                  : args.per_row() ? call.per_row_output(args.loss)
                                   : call.output(args.loss, {}, args.compute);
    auto stats = only_if<(F::kStats > 0)>(
        [&] { return call.vector(args.stats, 1 + F::kStats, args.compute); });
    Output scales;
    auto saved_scales =
        only_if<kTraining>([&] { return call.vector(scales, scales_size(args), Dtype::kFloat64); });
    auto derivatives = only_if<(kTraining && kHasDerivatives)>(
        [&] { return call.per_token_output(args.derivatives); });
    args.scales = scales.as<double>();
    join_rows(args, std::ranges::any_of(args.inputs, [](const LossInput& input) {
                return input.per_row || input.tokens.gap != 0;
              }));
    call.kernels.loss(formula, args, call);
    call.finish();
    if constexpr (kTraining || F::kStats > 0) {
      return std::tuple_cat(std::tuple{std::move(loss)}, std::move(stats), std::move(saved_scales),
                            std::move(derivatives));
    } else {
      return loss;
    }
  }

  // `own` lists the reader's arguments. The plain op gives the loss and any statistics, and
  // NAME_training adds what loss_backward takes: the scales, and any derivatives.
  static void add(const Registry& registry, const std::string& name, const std::string& own) {
    const auto signature = [&](int results) {
      std::string tensors = "Tensor";
      while (--results > 0) tensors += ", Tensor";
      return "(" + own + ", Tensor? mask, Tensor? cu_seqlens, int reduction, " +
             "Tensor? normalizer, float? number) -> (" + tensors + ")";
    };
    constexpr int kResults = 1 + (F::kStats > 0);
    registry.add(name, signature(kResults), TORCH_BOX(&forward<false>));
    if constexpr (!std::is_same_v<F, ImportanceWeights>) {
      registry.add(name + "_training", signature(kResults + 1 + kHasDerivatives),
                   TORCH_BOX(&forward<true>));
    }
  }
};

LossGradientArgs read_backward(Call& call, const MaybeTensor& mask, const MaybeTensor& cu_seqlens,
                               int64_t reduction, const Tensor& upstream, const Tensor& scales,
                               const MaybeTensor& derivatives) {
  LossGradientArgs args{};
  static_cast<Reducing&>(args) = read_rows(call, mask, cu_seqlens, reduction);
  const Operand saved = call.contiguous("scales", scales, Kind::kNumber, scales_size(args));
  if (saved.dtype != Dtype::kFloat64) reject("scales", "must be float64");
  args.scales = const_cast<double*>(saved.as<double>());
  args.derivatives = call.per_token("derivatives", derivatives);
  args.upstream = args.per_token() ? call.per_token("upstream", upstream)
                  : args.per_row() ? call.per_row("upstream", upstream)
                                   : call.contiguous("upstream", upstream, Kind::kReal, 1);
  return args;
}

void run_backward(Call& call, LossGradientArgs& args) {
  args.compute = call.compute();
  join_rows(args, args.derivatives.gap != 0 || args.upstream.gap != 0);
  if (args.rows.tokens > 0 && args.rows.count > 0) call.kernels.loss_backward(args, call);
  call.finish();
}

// `first` gives the gradient's shape and dtype.
Tensor loss_backward(Tensor first, MaybeTensor mask, MaybeTensor cu_seqlens, int64_t reduction,
                     Tensor upstream, Tensor scales, MaybeTensor derivatives) {
  Call call(first);
  auto args = read_backward(call, mask, cu_seqlens, reduction, upstream, scales, derivatives);
  Tensor gradient = call.output(args.gradient, first.sizes(), call.real_dtype("first", first));
  run_backward(call, args);
  return gradient;
}

// Turns the derivatives into the gradient. CUDA reads them through a cache that is for constant
// data.
void loss_backward_(Tensor derivatives, MaybeTensor mask, MaybeTensor cu_seqlens, int64_t reduction,
                    Tensor upstream, Tensor scales) {
  Call call(derivatives);
  if (!derivatives.is_cpu() || !derivatives.is_contiguous())
    reject("derivatives", "must be contiguous, on CPU");
  auto args = read_backward(call, mask, cu_seqlens, reduction, upstream, scales, derivatives);
  args.gradient = {derivatives.mutable_data_ptr(), derivatives.numel(), args.derivatives.dtype};
  run_backward(call, args);
}

}  // namespace

void add_losses(const Registry& registry) {
  Loss<&masked_kl>::add(
      registry, "masked_kl",
      "Tensor logprobs, Tensor ref_logprobs, int estimator, int? gradient, float clamp");
  Loss<&weighted_kl>::add(registry, "weighted_kl",
                          "Tensor logprobs, Tensor ref_logprobs, Tensor old_logprobs, "
                          "int estimator, int? gradient, float clamp");
  const std::string policy =
      "Tensor logprobs, Tensor old_logprobs, Tensor advantages, Tensor? weights, ";
  Loss<&ppo_loss>::add(registry, "ppo_loss",
                       policy + "float clip, float clip_high, float dual_clip");
  Loss<&gspo_loss>::add(registry, "gspo_loss", policy + "float clip, float clip_high");
  Loss<&cispo_loss>::add(registry, "cispo_loss", policy + "float min_ratio, float max_ratio");
  Loss<&sapo_loss>::add(registry, "sapo_loss", policy + "float tau_positive, float tau_negative");
  Loss<&dppo_loss>::add(registry, "dppo_loss",
                        policy + "float clip, float clip_high, float max_ratio, int divergence");
  Loss<&importance_weights>::add(registry, "importance_weights",
                                 "Tensor logprobs, Tensor sampler_logprobs, int level, float "
                                 "min_ratio, float max_ratio, bool drops");
  Loss<&value_loss>::add(registry, "value_loss",
                         "Tensor values, Tensor old_values, Tensor returns, float clip");
  Loss<&masked_reduce>::add(registry, "masked_reduce", "Tensor x");
  const std::string backward =
      "Tensor? mask, Tensor? cu_seqlens, int reduction, Tensor upstream, Tensor scales";
  registry.add("loss_backward",
               "(Tensor first, " + backward + ", Tensor? derivatives=None) -> Tensor",
               TORCH_BOX(&loss_backward));
  registry.add("loss_backward_", "(Tensor(a!) derivatives, " + backward + ") -> ()",
               TORCH_BOX(&loss_backward_));
}

}  // namespace rlhf::bindings
