// token_logprobs and exact_kl.
#include "bindings/call.h"

namespace rlhf::bindings {
namespace {

constexpr int64_t kSavedSize = sizeof(SavedRow) / sizeof(double);

void check_tokens(const VocabularyArgs& args) {
  for (int64_t row = 0; row < args.rows.count; ++row) {
    if (!args.kept(row) || args.token(row) != args.kNoToken) continue;
    const int64_t id = args.tokens.integer(row);
    reject("tokens", "must be in [0, " + std::to_string(args.rows.length) +
                         ") where unmasked, got " + std::to_string(id) +
                         (id == -100 ? "; pass mask=tokens != -100" : ""));
  }
}

// `other` is the tokens, or with kKl the reference's logits.
template <bool kKl>
VocabularyArgs read(Call& call, const Tensor& logits, const Tensor& other, const MaybeTensor& mask,
                    double temperature) {
  VocabularyArgs args{};
  args.rows = call.rows_along(-1);
  if (args.rows.length == 0) reject("logits", "must have a vocabulary of at least 1");
  args.logits[0] = call.logits("logits", logits);
  args.mask = call.per_row("mask", mask, Kind::kFlag);
  args.scale = 1 / temperature;
  if (kKl) {
    args.logits[1] = call.logits("ref_logits", other);
  } else {
    args.tokens = call.per_row("tokens", other, Kind::kNumber);
    if (is_floating(args.tokens.dtype)) reject("tokens", "must be int32 or int64");
    if (call.on_host()) check_tokens(args);
  }
  args.compute = call.compute();
  return args;
}

template <bool kKl>
using Results =
    std::conditional_t<kKl, std::tuple<Tensor, Tensor>, std::tuple<Tensor, Tensor, Tensor>>;

template <bool kKl>
Results<kKl> forward(Tensor logits, Tensor other, MaybeTensor mask, double temperature) {
  Call call(logits);
  VocabularyArgs args = read<kKl>(call, logits, other, mask, temperature);
  Output view;
  const int64_t shape[] = {args.rows.count, kSavedSize};
  const Tensor saved = call.output(view, Shape(shape, 2), Dtype::kFloat64);
  args.saved = view.as<SavedRow>();
  const Tensor first = call.per_row_output(args.results[0]);
  const MaybeTensor entropy = kKl ? MaybeTensor{} : call.per_row_output(args.results[1]);
  if (args.rows.count > 0) call.kernels.vocabulary(args, call);
  if constexpr (kKl) {
    return {first, saved};
  } else {
    return {first, *entropy, saved};
  }
}

template <bool kKl>
Tensor backward(const Tensor& logits, const Tensor& other, const MaybeTensor& mask,
                double temperature, const Tensor& saved, const MaybeTensor& of_first,
                const MaybeTensor& of_entropy, bool in_place) {
  Call call(logits);
  VocabularyArgs args = read<kKl>(call, logits, other, mask, temperature);
  const Operand rows = call.contiguous("saved", saved, Kind::kNumber, args.rows.count * kSavedSize);
  if (rows.dtype != Dtype::kFloat64) reject("saved", "must be float64");
  args.saved = const_cast<SavedRow*>(rows.as<SavedRow>());
  args.upstream[0] = call.per_row("upstream", of_first);
  args.upstream[1] = call.per_row("upstream", of_entropy);

  const Dtype dtype = args.logits[0].first.dtype;
  Tensor gradient = in_place ? logits : call.output(args.gradient, logits.sizes(), dtype);
  if (in_place) {
    if (!logits.is_contiguous()) reject("logits", "must be contiguous to be overwritten");
    args.gradient = {logits.mutable_data_ptr(), args.rows.tokens, dtype};
    if (reinterpret_cast<uintptr_t>(args.gradient.data) % 16) reject("logits", "must be aligned");
  }
  if (args.rows.count > 0) call.kernels.vocabulary_backward(args, call);
  return gradient;
}

template <bool kInPlace>
std::conditional_t<kInPlace, void, Tensor> token_logprobs_backward(Tensor logits, Tensor tokens,
                                                                   MaybeTensor mask,
                                                                   double temperature, Tensor saved,
                                                                   MaybeTensor of_logprobs,
                                                                   MaybeTensor of_entropy) {
  [[maybe_unused]] Tensor gradient =
      backward<false>(logits, tokens, mask, temperature, saved, of_logprobs, of_entropy, kInPlace);
  if constexpr (!kInPlace) return gradient;
}

Tensor exact_kl_backward(Tensor logits, Tensor ref_logits, MaybeTensor mask, double temperature,
                         Tensor saved, MaybeTensor of_kl) {
  return backward<true>(logits, ref_logits, mask, temperature, saved, of_kl, {}, false);
}

}  // namespace

// Forward's last output is `saved`, which backward takes with a gradient for each other output.
void add_vocabulary(const Registry& registry) {
  const std::string tokens = " logits, Tensor tokens, Tensor? mask, float temperature";
  const std::string gradients = ", Tensor saved, Tensor? of_logprobs, Tensor? of_entropy)";
  registry.add("token_logprobs", "(Tensor" + tokens + ") -> (Tensor, Tensor, Tensor)",
               TORCH_BOX(&forward<false>));
  registry.add("token_logprobs_backward", "(Tensor" + tokens + gradients + " -> Tensor",
               TORCH_BOX(&token_logprobs_backward<false>));
  // Overwrites the logits with their gradient; for those that linear_logprobs made itself.
  registry.add("token_logprobs_backward_", "(Tensor(a!)" + tokens + gradients + " -> ()",
               TORCH_BOX(&token_logprobs_backward<true>));
  const std::string pair = "(Tensor logits, Tensor ref_logits, Tensor? mask, float temperature";
  registry.add("exact_kl", pair + ") -> (Tensor, Tensor)", TORCH_BOX(&forward<true>));
  registry.add("exact_kl_backward", pair + ", Tensor saved, Tensor? of_kl) -> Tensor",
               TORCH_BOX(&exact_kl_backward));
}

}  // namespace rlhf::bindings
