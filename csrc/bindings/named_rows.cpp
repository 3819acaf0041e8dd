// The products of linear_logprobs under a support.
#include "bindings/call.h"

namespace rlhf::bindings {
namespace {

Table read_table(Call& call, const char* name, const Tensor& matrix, int64_t width) {
  if (matrix.dim() != 2) reject(name, "must be a matrix");
  const int64_t count = matrix.sizes().front();
  return {call.contiguous(name, matrix, Kind::kReal, count * width), count};
}

Tensor row_dots(Tensor hidden, Tensor weight, MaybeTensor bias, Tensor ids, bool in_float32) {
  Call call(hidden);
  RowDotsArgs args{};
  args.rows = call.rows_along(-1);
  args.hidden = read_table(call, "hidden", hidden, args.rows.length).data;
  args.weight = read_table(call, "weight", weight, args.rows.length);
  if (bias) args.bias = call.contiguous("bias", *bias, Kind::kReal, args.weight.count);
  if (ids.dim() != 2) reject("ids", "must be a matrix");
  args.ids_each = ids.sizes().back();
  args.ids = call.integers("ids", ids, args.rows.count * args.ids_each);
  args.compute = call.compute();
  const Tensor logits =
      call.output(args.logits, ids.sizes(), in_float32 ? args.compute : args.hidden.dtype);
  if (args.logits.size > 0) call.kernels.row_dots(args, call);
  return logits;
}

// The result has the shape and dtype of `like`, which is not read.
Tensor row_sums(Tensor like, Tensor table, Tensor factors, Tensor indices, Tensor offsets) {
  if (like.dim() != 2) reject("like", "must be a matrix");
  Call call(like);
  RowSumsArgs args{};
  args.rows = call.rows_along(-1);
  const Dtype dtype = call.real_dtype("like", like);
  args.table = read_table(call, "table", table, args.rows.length);
  const int64_t count = factors.numel();
  args.factors = call.contiguous("factors", factors, Kind::kReal, count);
  args.indices = call.integers("indices", indices, count);
  args.entries = {args.rows.count, 0, 1, count,
                  call.integers("offsets", offsets, args.rows.count + 1)};
  args.compute = call.compute();
  const Tensor sums = call.output(args.sums, like.sizes(), dtype);
  if (args.rows.tokens > 0) call.kernels.row_sums(args, call);
  return sums;
}

}  // namespace

void add_named_rows(const Registry& registry) {
  registry.add(
      "row_dots",
      "(Tensor hidden, Tensor weight, Tensor? bias, Tensor ids, bool in_float32) -> Tensor",
      TORCH_BOX(&row_dots));
  registry.add(
      "row_sums",
      "(Tensor like, Tensor table, Tensor factors, Tensor indices, Tensor offsets) -> Tensor",
      TORCH_BOX(&row_sums));
}

}  // namespace rlhf::bindings
