#include "bindings/call.h"

namespace rlhf::bindings {
namespace {

constexpr int64_t kMomentsSize = sizeof(Moments) / sizeof(double);

WhitenArgs read(Call& call, const Rows& rows, const Tensor& x, const MaybeTensor& mask) {
  WhitenArgs args{};
  args.rows = rows;
  args.x = call.per_token("x", x);
  args.mask = call.per_token("mask", mask, Kind::kFlag);
  args.compute = call.compute();
  return args;
}

// `moments` is [ranks, 3], as the op of that name gives them.
Tensor whiten(Tensor x, MaybeTensor mask, MaybeTensor moments, std::optional<int64_t> dim,
              bool keep_mean, double correction, double eps) {
  Call call(x);
  WhitenArgs args = read(call, dim ? call.rows_along(*dim) : call.single_row(), x, mask);
  args.keep_mean = keep_mean;
  args.correction = correction;
  args.eps = eps;
  if (moments) {
    args.given_count = moments->numel() / kMomentsSize;
    const Operand given =
        call.contiguous("moments", *moments, Kind::kNumber, args.given_count * kMomentsSize);
    if (dim || given.dtype != Dtype::kFloat64) reject("moments", "must be float64, with no dim");
    args.given = given.as<Moments>();
  }
  Tensor whitened = call.per_token_output(args.whitened);
  if (args.rows.tokens > 0) call.kernels.whiten(args, call);
  return whitened;
}

Tensor moments(Tensor x, MaybeTensor mask) {
  Call call(x);
  const WhitenArgs args = read(call, call.single_row(), x, mask);
  Output view;
  Tensor result = call.output(view, Shape(&kMomentsSize, 1), Dtype::kFloat64);
  call.kernels.moments(args, view.as<Moments>(), call);
  return result;
}

}  // namespace

void add_whiten(const Registry& registry) {
  registry.add("whiten",
               "(Tensor x, Tensor? mask, Tensor? moments, int? dim, bool keep_mean, "
               "float correction, float eps) -> Tensor",
               TORCH_BOX(&whiten));
  registry.add("moments", "(Tensor x, Tensor? mask) -> Tensor", TORCH_BOX(&moments));
}

}  // namespace rlhf::bindings
