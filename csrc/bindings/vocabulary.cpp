// token_logprobs and the divergences.
#include "bindings/call.h"

namespace rlhf::bindings {
namespace {

using Start = std::optional<int64_t>;

template <class F>
constexpr int64_t kSavedSize = sizeof(typename F::Saved) / sizeof(double);

VocabularyArgs read_logits(Call& call, const Tensor& logits, const MaybeTensor& mask, double scale,
                           double tanh_scale) {
  VocabularyArgs args{};
  args.formula = VocabularyFormula::kTokenLogprobs;
  args.rows = call.rows_along(-1);
  args.logits[0] = call.logits("logits", logits);
  args.mask = call.per_row("mask", mask, Kind::kFlag);
  args.scale = scale;
  args.tanh_scale = tanh_scale;
  args.compute = call.compute();
  return args;
}

void read_teacher(Call& call, VocabularyArgs& args, const Tensor& teacher_logits, int64_t kind,
                  double beta, double scale, double tanh_scale) {
  args.formula = option<VocabularyFormula>("kind", kind);
  args.logits[1] = call.logits("teacher_logits", teacher_logits);
  args.beta = beta;
  args.teacher_scale = scale;
  args.teacher_tanh_scale = tanh_scale;
  args.scale_ratio = scale / args.scale;
  args.compute = call.compute();
}

// The messages are those of `check_ids` in rlhf_ext/ops/vocabulary/_targets.py.
void check_ids(const VocabularyArgs& args) {
  const Ids& ids = args.ids;
  for (int64_t row = 0; row < args.rows.count; ++row) {
    for (int64_t i = 0; i < ids.count && args.kept(row); ++i) {
      const int64_t id = ids.at(row, i);
      if ((id >= 0 && id < args.rows.length) || ids.is_padding(row, i)) continue;
      const bool token = i < ids.token_count, padded = !token || ids.pads_tokens;
      reject(token ? "tokens" : "support",
             "must be in [0, " + std::to_string(args.rows.length) + ")" + (padded ? " or -1" : "") +
                 " where unmasked, got " + std::to_string(id) +
                 (id == -100 && !padded ? "; pass mask=tokens != -100" : ""));
    }
  }
}

// With a `start` the logits are only some of the vocabulary's, and the caller checks the ids.
void read_ids(Call& call, VocabularyArgs& args, const Tensor& logits, const Tensor& tokens,
              const MaybeTensor& support, Start start) {
  Ids& ids = args.ids;
  ids.pads_tokens = tokens.dim() == logits.dim();
  ids.count = ids.token_count = ids.pads_tokens ? tokens.sizes().back() : 1;
  ids.tokens = call.integers("tokens", tokens, args.rows.count * ids.token_count);
  if ((ids.has_support = support.has_value())) {
    if (support->dim() != logits.dim()) reject("support", "must have the rank of the logits");
    ids.support = call.integers("support", *support, args.rows.count * support->sizes().back());
    ids.count += support->sizes().back();
  }
  args.first_id = start.value_or(0);
  if (args.first_id < args.kNamedOnly) reject("start", "is out of range");
  if (!start && call.on_host()) check_ids(args);
}

template <class F>
Tensor make_saved(Call& call, VocabularyArgs& args) {
  Output view;
  const int64_t shape[] = {args.rows.count, kSavedSize<F>};
  const Tensor saved = call.output(view, Shape(shape, 2), Dtype::kFloat64);
  args.saved = view.data;
  return saved;
}

template <class F>
void* read_saved(Call& call, const char* name, const Tensor& saved, int64_t rows) {
  const Operand view = call.contiguous(name, saved, Kind::kNumber, rows * kSavedSize<F>);
  if (view.dtype != Dtype::kFloat64) reject(name, "must be float64");
  return const_cast<void*>(view.data);
}

template <class F>
void read_earlier(Call& call, VocabularyArgs& args, const MaybeTensor& earlier) {
  if (!earlier) return;
  args.earlier_count = earlier->dim() == 3 ? earlier->sizes().front() : 1;
  args.earlier = read_saved<F>(call, "earlier", *earlier, args.earlier_count * args.rows.count);
}

Operand read_reals(Call& call, const char* name, const MaybeTensor& tensor, int64_t size) {
  return tensor ? call.contiguous(name, *tensor, Kind::kReal, size) : Operand{};
}

Tensor differentiate(Call& call, VocabularyArgs& args, const Tensor& logits, bool in_place) {
  const Dtype dtype = args.logits[0].first.dtype;
  Tensor gradient = in_place ? logits : call.output(args.gradient, logits.sizes(), dtype);
  if (in_place) {
    if (!logits.is_contiguous()) reject("logits", "must be contiguous to be overwritten");
    args.gradient = {logits.mutable_data_ptr(), args.rows.tokens, dtype};
    if (reinterpret_cast<uintptr_t>(args.gradient.data) % 16) reject("logits", "must be aligned");
  }
  if (args.rows.tokens > 0) call.kernels.vocabulary_backward(args, call);
  return gradient;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> token_logprobs(Tensor logits, Tensor tokens,
                                                          MaybeTensor support, MaybeTensor mask,
                                                          double scale, double tanh_scale,
                                                          Start start, bool with_entropy,
                                                          MaybeTensor earlier,
                                                          MaybeTensor earlier_picked) {
  Call call(logits);
  VocabularyArgs args = read_logits(call, logits, mask, scale, tanh_scale);
  read_ids(call, args, logits, tokens, support, start);
  const int64_t rows = args.rows.count, shape[] = {rows, args.ids.count};
  args.reads_rows = args.rows.length > 0 && (with_entropy || !support);
  read_earlier<TokenLogprobs>(call, args, earlier);
  args.earlier_picked = read_reals(call, "earlier_picked", earlier_picked, rows * args.ids.count);

  const Tensor logprobs = call.output(args.results[0], tokens.sizes(), args.compute);
  const Tensor entropy = call.per_row_output(args.results[1]);
  const Tensor saved = make_saved<TokenLogprobs>(call, args);
  const Tensor picked = call.output(args.picked, Shape(shape, 2), args.compute);
  if (rows > 0) call.kernels.vocabulary(args, call);
  return {logprobs, entropy, saved, picked};
}

template <bool kInPlace>
std::conditional_t<kInPlace, void, Tensor> token_logprobs_backward(
    Tensor logits, Tensor tokens, MaybeTensor support, MaybeTensor mask, double scale,
    double tanh_scale, Start start, Tensor saved, Tensor picked, MaybeTensor grad_logprobs,
    MaybeTensor grad_entropy) {
  Call call(logits);
  VocabularyArgs args = read_logits(call, logits, mask, scale, tanh_scale);
  read_ids(call, args, logits, tokens, support, start.value_or(0));
  const int64_t rows = args.rows.count;
  args.saved = read_saved<TokenLogprobs>(call, "saved", saved, rows);
  const Operand view = read_reals(call, "picked", picked, rows * args.ids.count);
  args.picked = {const_cast<void*>(view.data), picked.numel(), view.dtype};
  args.upstream[0] = read_reals(call, "upstream", grad_logprobs, rows * args.ids.token_count);
  args.upstream[1] = call.per_row("upstream", grad_entropy);
  [[maybe_unused]] Tensor gradient = differentiate(call, args, logits, kInPlace);
  if constexpr (!kInPlace) return gradient;
}

// The JSD takes two calls. One with no `first_pass` is that pass, which gives the reverse KL.
std::tuple<Tensor, Tensor> divergence(Tensor logits, Tensor teacher_logits, MaybeTensor mask,
                                      MaybeTensor first_pass, int64_t kind, double beta,
                                      double scale, double tanh_scale, double teacher_scale,
                                      double teacher_tanh_scale, MaybeTensor earlier) {
  Call call(logits);
  VocabularyArgs args = read_logits(call, logits, mask, scale, tanh_scale);
  read_teacher(call, args, teacher_logits, kind, beta, teacher_scale, teacher_tanh_scale);
  read_earlier<Kl>(call, args, earlier);
  if (first_pass) {
    args.first_pass = read_saved<Kl>(call, "first_pass", *first_pass, args.rows.count);
  } else if (args.formula == VocabularyFormula::kJsd) {
    args.formula = VocabularyFormula::kReverseKl;
  }
  args.reads_rows = args.rows.length > 0;
  const Tensor result = call.per_row_output(args.results[0]);
  const Tensor saved = make_saved<Kl>(call, args);
  if (args.rows.count > 0) call.kernels.vocabulary(args, call);
  return {result, saved};
}

template <bool kInPlace>
std::conditional_t<kInPlace, void, Tensor> divergence_backward(
    Tensor logits, Tensor teacher_logits, MaybeTensor mask, MaybeTensor, int64_t kind, double beta,
    double scale, double tanh_scale, double teacher_scale, double teacher_tanh_scale, Tensor saved,
    MaybeTensor upstream) {
  Call call(logits);
  VocabularyArgs args = read_logits(call, logits, mask, scale, tanh_scale);
  read_teacher(call, args, teacher_logits, kind, beta, teacher_scale, teacher_tanh_scale);
  args.saved = read_saved<Kl>(call, "saved", saved, args.rows.count);
  args.upstream[0] = call.per_row("upstream", upstream);
  [[maybe_unused]] Tensor gradient = differentiate(call, args, logits, kInPlace);
  if constexpr (!kInPlace) return gradient;
}

}  // namespace

// Forward returns its results, and then what backward takes before their gradients. That is
// `saved`, and for token_logprobs `picked`. Handed to the call on another slice of the
// vocabulary as `earlier` and `earlier_picked`, they make its results those of both slices.
void add_vocabulary(const Registry& registry) {
  const std::string tokens =
      " logits, Tensor tokens, Tensor? support, Tensor? mask, float scale, float tanh_scale, "
      "int? start";
  const std::string gradients =
      ", Tensor saved, Tensor picked, Tensor? grad_logprobs, Tensor? grad_entropy)";
  registry.add("token_logprobs",
               "(Tensor" + tokens +
                   ", bool with_entropy, Tensor? earlier, Tensor? earlier_picked) -> "
                   "(Tensor, Tensor, Tensor, Tensor)",
               TORCH_BOX(&token_logprobs));
  registry.add("token_logprobs_backward", "(Tensor" + tokens + gradients + " -> Tensor",
               TORCH_BOX(&token_logprobs_backward<false>));
  // Overwrites the logits with their gradient; for those that the output layer made itself.
  registry.add("token_logprobs_backward_", "(Tensor(a!)" + tokens + gradients + " -> ()",
               TORCH_BOX(&token_logprobs_backward<true>));
  const std::string pair =
      " logits, Tensor teacher_logits, Tensor? mask, Tensor? first_pass, int kind, float beta, "
      "float scale, float tanh_scale, float teacher_scale, float teacher_tanh_scale";
  const std::string upstream = ", Tensor saved, Tensor? upstream)";
  registry.add("divergence", "(Tensor" + pair + ", Tensor? earlier) -> (Tensor, Tensor)",
               TORCH_BOX(&divergence));
  registry.add("divergence_backward", "(Tensor" + pair + upstream + " -> Tensor",
               TORCH_BOX(&divergence_backward<false>));
  registry.add("divergence_backward_", "(Tensor(a!)" + pair + upstream + " -> ()",
               TORCH_BOX(&divergence_backward<true>));
}

}  // namespace rlhf::bindings
