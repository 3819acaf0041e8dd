#include "bindings/call.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <stdexcept>

namespace rlhf::bindings {
namespace {

using torch::headeronly::ScalarType;

std::optional<Dtype> dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return Dtype::kFloat32;
    case ScalarType::Double:
      return Dtype::kFloat64;
    case ScalarType::Half:
      return Dtype::kFloat16;
    case ScalarType::BFloat16:
      return Dtype::kBFloat16;
    case ScalarType::Bool:
    case ScalarType::Byte:
    case ScalarType::Char:
      return Dtype::kInt8;
    case ScalarType::Short:
    case ScalarType::UInt16:
      return Dtype::kInt16;
    case ScalarType::Int:
    case ScalarType::UInt32:
      return Dtype::kInt32;
    case ScalarType::Long:
    case ScalarType::UInt64:
      return Dtype::kInt64;
    default:
      return std::nullopt;
  }
}

int32_t shim_dtype(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat32:
      return aoti_torch_dtype_float32();
    case Dtype::kFloat64:
      return aoti_torch_dtype_float64();
    case Dtype::kFloat16:
      return aoti_torch_dtype_float16();
    case Dtype::kBFloat16:
      return aoti_torch_dtype_bfloat16();
    case Dtype::kInt64:
      return aoti_torch_dtype_int64();
    default:
      return aoti_torch_dtype_int8();
  }
}

bool suits(Kind kind, Dtype dtype) {
  return is_floating(dtype) || kind == Kind::kFlag ||
         (kind == Kind::kNumber && size_of(dtype) >= 4);
}

int64_t product(Shape shape, size_t begin, size_t end) {
  int64_t result = 1;
  for (size_t i = begin; i < end; ++i) result *= shape[i];
  return result;
}

// Rows come in evenly spaced runs, and the runs are evenly spaced: as in `x[:, :-1]` of rank 3.
struct Spacing {
  int64_t run = 1;
  int64_t row_stride = 0;
  std::optional<int64_t> run_stride;  // If there are several.
};

// Nothing if the rows are not contiguous, or lie in a more tangled way.
std::optional<Spacing> spacing_of(const Tensor& tensor) {
  const Shape sizes = tensor.sizes();
  const Shape strides = tensor.strides();
  if (sizes.back() > 1 && strides.back() != 1) return std::nullopt;
  Spacing spacing;
  int64_t runs = 1;
  for (size_t i = sizes.size() - 1; i-- > 0;) {
    if (sizes[i] <= 1) continue;
    if (spacing.run == 1) spacing.row_stride = strides[i];
    if (runs == 1 && strides[i] == spacing.row_stride * spacing.run) {
      spacing.run *= sizes[i];
      continue;
    }
    if (runs == 1) spacing.run_stride = strides[i];
    if (strides[i] != *spacing.run_stride * runs) return std::nullopt;
    runs *= sizes[i];
  }
  return spacing;
}

}  // namespace

void reject(const char* name, const std::string& problem) {
  throw std::invalid_argument(name + (" " + problem));
}

Call::Call(const Tensor& like)
    : shape_(like.sizes()), tokens_(like.numel()), device_(like.device()) {
  if (shape_.empty()) reject("the first tensor", "must have at least one dimension");
  device = device_.index();
  if (!device_.is_cpu()) guard_.emplace(device);
  stream = backend::stream(device);
}

Rows Call::rows(const MaybeTensor& cu_seqlens) {
  if (!cu_seqlens) return rows_along(-1);
  const int64_t count = cu_seqlens->numel() - 1;
  const bool one_row = shape_.size() == 1 || (shape_.size() == 2 && shape_[0] == 1);
  if (!one_row || count < 0) reject("cu_seqlens", "must be [S + 1], for tokens [N] or [1, N]");
  const Operand offsets = integers("cu_seqlens", *cu_seqlens, count + 1);
  rows_ = {count, ceil_div(tokens_, greater(count, 1)), 1, tokens_, offsets};
  if (on_host()) check_offsets();
  return rows_;
}

void Call::check_offsets() const {
  for (int64_t i = 0; i <= rows_.count; ++i) {
    if (rows_.offset_ok(i)) continue;
    reject("cu_seqlens", "must ascend from 0 to the number of tokens, " + std::to_string(tokens_) +
                             ", but entry " + std::to_string(i) + " is " +
                             std::to_string(rows_.offsets.integer(i)));
  }
}

Rows Call::rows_along(int64_t dim) {
  const int64_t rank = shape_.size();
  if (dim < -rank || dim >= rank) reject("dim", "is out of range");
  if (dim < 0) dim += rank;
  gaps_allowed_ = dim == rank - 1;
  return rows_ = {
             product(shape_, 0, dim), shape_[dim], product(shape_, dim + 1, rank), tokens_, {}};
}

Rows Call::single_row() { return rows_ = Rows::single(tokens_); }

Operand Call::operand(const char* name, const Tensor& tensor, Kind kind) {
  if (!(tensor.device() == device_)) reject(name, "is on another device");
  const std::optional<Dtype> dtype = dtype_of(tensor);
  if (!dtype || !suits(kind, *dtype)) reject(name, "has an unsupported dtype");
  if (kind == Kind::kReal && *dtype == Dtype::kFloat64 && tensor.dim() > 0) compute_ = *dtype;
  return {tensor.const_data_ptr(), 0, *dtype};
}

Operand Call::contiguous(const char* name, const Tensor& tensor, Kind kind, int64_t size) {
  if (tensor.numel() != size) reject(name, "must have " + std::to_string(size) + " elements");
  Operand view = operand(name, tensor, kind);
  if (size > 0 && !view) reject(name, "has no storage");
  if (!tensor.is_contiguous()) {
    view.data = temporaries_.emplace_back(torch::stable::contiguous(tensor)).const_data_ptr();
  }
  return view;
}

Operand Call::integers(const char* name, const Tensor& tensor, int64_t size) {
  const Operand view = contiguous(name, tensor, Kind::kNumber, size);
  if (is_floating(view.dtype)) reject(name, "must be int32 or int64");
  return view;
}

bool Call::is_per_token(const Tensor& tensor) const {
  const Shape shape = tensor.sizes();
  return std::equal(shape.begin(), shape.end(), shape_.begin(), shape_.end());
}

Operand Call::per_token(const char* name, const MaybeTensor& tensor, Kind kind) {
  if (!tensor) return {};
  if (!is_per_token(*tensor)) reject(name, "must have the shape of the other token tensors");
  if (gaps_allowed_ && !tensor->is_contiguous()) {
    Operand view = operand(name, *tensor, kind);
    const std::optional<Spacing> spacing = spacing_of(*tensor);
    if (view && spacing && !spacing->run_stride) {
      view.gap = spacing->row_stride - rows_.length;
      return view;
    }
  }
  return contiguous(name, *tensor, kind, tokens_);
}

Operand Call::per_row(const char* name, const MaybeTensor& tensor, Kind kind) {
  return tensor ? contiguous(name, *tensor, kind, rows_.count * rows_.columns) : Operand{};
}

Logits Call::logits(const char* name, const Tensor& tensor) {
  if (!is_per_token(tensor)) reject(name, "must have the shape of the logits");
  const Operand view = operand(name, tensor, Kind::kReal);
  if (const std::optional<Spacing> spacing = spacing_of(tensor); view && spacing) {
    return {view, spacing->run, spacing->row_stride, spacing->run_stride.value_or(0)};
  }
  return {contiguous(name, tensor, Kind::kReal, tokens_), 1, 0, rows_.length};
}

Coefficient Call::coefficient(const char* name, const MaybeTensor& tensor, double number) {
  const Coefficient result{tensor ? contiguous(name, *tensor, Kind::kNumber, 1) : Operand{},
                           number};
  if (on_host() && !(result.raw() >= 0)) {
    reject(name, "must be at least 0, got " + std::to_string(result.raw()));
  }
  return result;
}

// Straight to the allocator: torch::stable::empty goes through the dispatcher.
Tensor Call::empty(Shape shape, Dtype dtype, void*& data) const {
  std::vector<int64_t> strides(shape.size() + 1, 1);
  for (size_t i = shape.size(); i-- > 1;) strides[i - 1] = strides[i] * greater(shape[i], 1);
  const int32_t type =
      device_.is_cpu() ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(),
                                                  shim_dtype(dtype), type, device, &handle));
  Tensor tensor(handle);
  data = tensor.mutable_data_ptr();
  backend::allocated(data, tensor.numel() * size_of(dtype));
  return tensor;
}

Tensor Call::output(Output& view, Shape shape, Dtype dtype) {
  Tensor tensor = empty(shape, dtype, view.data);
  view.size = tensor.numel();
  view.dtype = dtype;
  outputs_.at[output_count_++] = view;
  return tensor;
}

Tensor Call::per_row_output(Output& view) {
  const Shape shape =
      rows_.offsets ? Shape(&rows_.count, 1) : Shape(shape_.data(), shape_.size() - 1);
  return output(view, shape, compute_);
}

void* Call::allocate(int64_t bytes) {
  void* data;
  temporaries_.push_back(empty(Shape(&bytes, 1), Dtype::kInt8, data));
  return data;
}

void Call::finish() {
  if (rows_.offsets && !on_host()) kernels.reject_bad_offsets(rows_, outputs_, *this);
}

void Call::parallel_for(int64_t count, int64_t grain, Task task, void* state) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, task, state));
}

}  // namespace rlhf::bindings
