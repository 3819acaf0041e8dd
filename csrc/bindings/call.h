// One call of an op: turns tensors into operands, and owns what the kernels borrow.
//
// The Python functions check arguments first, and explain themselves at length. The checks here
// are those that keep a direct call through torch.ops in bounds, and those of tensors' values.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "bindings/backend.h"

namespace rlhf::bindings {

using Tensor = torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

// What a tensor holds. Only reals have a say in the compute type.
enum class Kind { kReal, kFlag, kNumber };

// Raises ValueError.
[[noreturn]] void reject(const char* name, const std::string& problem);

template <class Enum>
Enum option(const char* name, int64_t index) {
  if (index < 0 || index >= static_cast<int64_t>(Enum::kCount)) reject(name, "is unknown");
  return static_cast<Enum>(index);
}

class Call final : public Context {
 public:
  // `like` gives the device, and the shape of all token tensors.
  explicit Call(const Tensor& like);

  // One of these three comes first, and says how the tokens form rows.
  Rows rows(const MaybeTensor& cu_seqlens);
  Rows rows_along(int64_t dim);
  Rows single_row();

  bool is_per_token(const Tensor& tensor) const;
  Operand per_token(const char* name, const MaybeTensor& tensor, Kind kind = Kind::kReal);
  Operand per_row(const char* name, const MaybeTensor& tensor, Kind kind = Kind::kReal);
  Operand contiguous(const char* name, const Tensor& tensor, Kind kind, int64_t size);
  Operand integers(const char* name, const Tensor& tensor, int64_t size);
  Dtype real_dtype(const char* name, const Tensor& tensor) {
    return operand(name, tensor, Kind::kReal).dtype;
  }
  Logits logits(const char* name, const Tensor& tensor);
  Coefficient coefficient(const char* name, const MaybeTensor& tensor, double number);

  // These come after all inputs are read.
  Dtype compute() const { return compute_; }
  Tensor output(Output& view, Shape shape, Dtype dtype);
  Tensor per_token_output(Output& view) { return output(view, shape_, compute_); }
  Tensor vector(Output& view, int64_t size, Dtype dtype) {
    return output(view, Shape(&size, 1), dtype);
  }
  Tensor per_row_output(Output& view);

  // Whether values in tensors can be checked without synchronising.
  bool on_host() const { return kernels.reject_bad_offsets == nullptr; }

  // After the kernel: on a device, bad cu_seqlens turn the outputs to NaN.
  void finish();

  void parallel_for(int64_t count, int64_t grain, Task task, void* state) override;

  const Kernels& kernels = backend::kernels();

 private:
  void* allocate(int64_t bytes) override;
  Tensor empty(Shape shape, Dtype dtype, void*& data) const;
  Operand operand(const char* name, const Tensor& tensor, Kind kind);
  void check_offsets() const;

  const Shape shape_;
  const int64_t tokens_;
  const torch::stable::Device device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Rows rows_;
  bool gaps_allowed_ = false;
  Dtype compute_ = Dtype::kFloat32;
  Outputs outputs_;
  int output_count_ = 0;
  // Freed when the call returns, which is safe on a device: torch's allocator is stream-ordered.
  std::vector<Tensor> temporaries_;
};

}  // namespace rlhf::bindings
