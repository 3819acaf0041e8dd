// The ops of one decoding step: the linear layers, attention, and the draw.
#include "bindings/call.h"

namespace rlhf::bindings {
namespace {

// An operand of the kernels that compute in float32 alone.
Operand narrow(Call& call, const char* name, const Tensor& tensor, int64_t size) {
  const Operand view = call.contiguous(name, tensor, Kind::kReal, size);
  if (view.dtype == Dtype::kFloat64) reject(name, "must not be float64");
  return view;
}

const int32_t* table(Call& call, const char* name, const Tensor& tensor, int64_t size) {
  const Operand view = call.integers(name, tensor, size);
  if (view.dtype != Dtype::kInt32) reject(name, "must be int32");
  return view.as<int32_t>();
}

std::tuple<Tensor, Tensor, Tensor> sample_tokens(Tensor logits, Tensor uniforms, double scale,
                                                 int64_t top_k, double top_p, double min_gap) {
  Call call(logits);
  SamplingArgs args{};
  args.rows = call.rows_along(-1);
  if (args.rows.length == 0) reject("logits", "must have at least one id");
  if (!(scale > 0 && top_k > 0 && top_p > 0 && min_gap >= 0))
    reject("an option", "is out of range");
  args.logits = call.logits("logits", logits);
  args.compute = call.compute();  // The uniforms have no say in it.
  args.uniforms = call.per_row("uniforms", uniforms);
  for (int64_t row = 0; call.on_host() && row < args.rows.count; ++row) {
    if (const double x = args.uniforms.real(row); !(x >= 0 && x < 1)) {
      reject("uniforms", "must be in [0, 1), got " + std::to_string(x));
    }
  }
  args.scale = scale, args.top_k = top_k, args.top_p = top_p, args.min_gap = min_gap;
  const Shape shape(logits.sizes().data(), logits.dim() - 1);
  const std::tuple results{call.output(args.tokens, shape, Dtype::kInt64),
                           call.output(args.logprobs, shape, args.compute),
                           call.output(args.sampler_logprobs, shape, args.compute)};
  if (args.rows.count > 0) call.kernels.sample_tokens(args, call);
  return results;
}

Pool read_pool(Call& call, const char* name, const Tensor& pool, int64_t heads, int64_t nodes) {
  const int64_t width = pool.dim() == 3 ? pool.sizes()[2] : 0;
  if (width < 1 || width > kWidestHead) reject(name, "must be [heads, nodes, 1 to 256]");
  return {narrow(call, name, pool, heads * nodes * width), static_cast<int>(width)};
}

Tensor decode_attention(Tensor queries, Tensor keys, Tensor values, Tensor prefix_nodes,
                        Tensor extents, int64_t longest_tail, MaybeTensor firsts, MaybeTensor sinks,
                        double scale, double softcap) {
  if (queries.dim() != 3 || keys.dim() != 3 || prefix_nodes.dim() != 2) {
    reject("queries and keys", "must have three dimensions, and prefix_nodes two");
  }
  Call call(queries);
  DecodeAttentionArgs args{};
  const int64_t heads = queries.sizes()[1];
  args.rows = queries.sizes()[0], args.key_heads = keys.sizes()[0], args.nodes = keys.sizes()[1];
  if (keys.numel() == 0 || heads % args.key_heads != 0) {
    reject("keys", "must have a node, and heads that divide the queries' heads");
  }
  args.group = heads / args.key_heads;
  args.keys = read_pool(call, "keys", keys, args.key_heads, args.nodes);
  args.values = read_pool(call, "values", values, args.key_heads, args.nodes);
  if (args.values.data.dtype != args.keys.data.dtype) reject("values", "must have the keys' dtype");
  args.queries = narrow(call, "queries", queries, args.rows * heads * args.keys.width);
  if (prefix_nodes.numel() == 0) reject("prefix_nodes", "must not be empty");
  args.prefixes = prefix_nodes.sizes()[0];
  args.longest_prefix = bounded(prefix_nodes.sizes()[1], 0, INT32_MAX / 2);
  args.longest_tail = bounded(longest_tail, 0, INT32_MAX / 2);
  args.prefix_nodes = table(call, "prefix_nodes", prefix_nodes, prefix_nodes.numel());
  args.extents = table(call, "extents", extents, 4 * args.rows);
  if (firsts) args.firsts = call.integers("firsts", *firsts, args.rows);
  if (sinks) args.sinks = call.contiguous("sinks", *sinks, Kind::kReal, heads);
  args.scale = scale, args.softcap = softcap;
  const int64_t shape[] = {args.rows, heads, args.values.width};
  const Tensor output = call.output(args.output, Shape(shape, 3), args.values.data.dtype);
  if (args.output.size > 0) call.kernels.decode_attention(args, call);
  return output;
}

// `weight` is [columns, depth], or with `is_transposed` [depth, columns].
Tensor few_rows_linear(Tensor inputs, Tensor weight, MaybeTensor bias, bool is_transposed,
                       bool in_float32) {
  Call call(inputs);
  if (!call.kernels.few_rows_linear) reject("inputs", "must be on the CPU");
  if (weight.dim() != 2) reject("weight", "must be a matrix");
  const Rows rows = call.rows_along(-1);
  FewRowsArgs args{};
  args.rows = rows.count, args.depth = rows.length, args.columns = weight.sizes()[is_transposed];
  if (args.depth > INT32_MAX) reject("inputs", "has too many columns");
  args.is_transposed = is_transposed;
  args.inputs = narrow(call, "inputs", inputs, rows.tokens);
  args.weight = narrow(call, "weight", weight, args.columns * args.depth);
  if (bias) args.bias = narrow(call, "bias", *bias, args.columns);
  std::vector<int64_t> shape(inputs.sizes().begin(), inputs.sizes().end());
  shape.back() = args.columns;
  const Tensor output = call.output(args.output, Shape(shape.data(), shape.size()),
                                    in_float32 ? Dtype::kFloat32 : args.inputs.dtype);
  if (args.output.size > 0) call.kernels.few_rows_linear(args, call);
  return output;
}

}  // namespace

void add_sampling(const Registry& registry) {
  registry.add("sample_tokens",
               "(Tensor logits, Tensor uniforms, float scale, int top_k, float top_p, "
               "float min_gap) -> (Tensor, Tensor, Tensor)",
               TORCH_BOX(&sample_tokens));
  registry.add("decode_attention",
               "(Tensor queries, Tensor keys, Tensor values, Tensor prefix_nodes, Tensor extents, "
               "int longest_tail, Tensor? firsts, Tensor? sinks, float scale, float softcap) "
               "-> Tensor",
               TORCH_BOX(&decode_attention));
  registry.add("few_rows_linear",
               "(Tensor inputs, Tensor weight, Tensor? bias, bool is_transposed, bool in_float32) "
               "-> Tensor",
               TORCH_BOX(&few_rows_linear));
}

}  // namespace rlhf::bindings
