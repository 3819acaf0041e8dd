// whiten and group_advantages, which both normalise by moments.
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
const Moments* read_moments(Call& call, const Tensor& moments, int64_t& ranks) {
  ranks = moments.numel() / kMomentsSize;
  const Operand view = call.contiguous("moments", moments, Kind::kNumber, ranks * kMomentsSize);
  if (view.dtype != Dtype::kFloat64) reject("moments", "must be float64");
  return view.as<Moments>();
}

Tensor whiten(Tensor x, MaybeTensor mask, MaybeTensor moments, std::optional<int64_t> dim,
              bool keep_mean, double correction, double eps) {
  Call call(x);
  WhitenArgs args = read(call, dim ? call.rows_along(*dim) : call.single_row(), x, mask);
  args.keep_mean = keep_mean;
  args.correction = correction;
  args.eps = eps;
  if (moments && dim) reject("moments", "must come with no dim");
  if (moments) args.given = read_moments(call, *moments, args.given_count);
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

// Groups are given by `size`, or by `ids` and `order`, which are the two results of a sort.
Tensor group_advantages(Tensor scores, MaybeTensor mask, int64_t size, MaybeTensor ids,
                        MaybeTensor order, MaybeTensor moments, bool leaves_one_out, int64_t scale,
                        double eps) {
  Call call(scores);
  GroupArgs args{};
  args.count = call.single_row().tokens;
  args.scores = call.per_token("scores", scores);
  args.mask = call.per_token("mask", mask, Kind::kFlag);
  args.size = ids ? 1 : size;
  if (args.size < 1 || args.count % args.size != 0) reject("size", "must divide the scores");
  if (ids) args.ids = call.integers("ids", *ids, args.count);
  if (order) args.order = call.integers("order", *order, args.count);
  if (moments) args.of_ranks = read_moments(call, *moments, args.ranks);
  args.leaves_one_out = leaves_one_out;
  args.scale = option<GroupScale>("scale", scale);
  args.eps = eps;
  Tensor advantages = call.per_token_output(args.advantages);
  if (args.count > 0) call.kernels.group_advantages(args, call);
  return advantages;
}

}  // namespace

void add_whiten(const Registry& registry) {
  registry.add("whiten",
               "(Tensor x, Tensor? mask, Tensor? moments, int? dim, bool keep_mean, "
               "float correction, float eps) -> Tensor",
               TORCH_BOX(&whiten));
  registry.add("moments", "(Tensor x, Tensor? mask) -> Tensor", TORCH_BOX(&moments));
  registry.add("group_advantages",
               "(Tensor scores, Tensor? mask, int size, Tensor? ids, Tensor? order, "
               "Tensor? moments, bool leaves_one_out, int scale, float eps) -> Tensor",
               TORCH_BOX(&group_advantages));
}

}  // namespace rlhf::bindings
