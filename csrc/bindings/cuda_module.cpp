// rlhf_ext._cuda: registers the CUDA kernels. It loads only under a torch built with CUDA.
#include <pybind11/pybind11.h>
#include <torch/csrc/stable/accelerator.h>

#include "bindings/backend.h"
#include "cuda/ops.h"

namespace rlhf::bindings {

const Kernels& backend::kernels() { return cuda::kKernels; }

void* backend::stream(int device) {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return stream;
}

void backend::allocated(void*, int64_t) {}

STABLE_TORCH_LIBRARY_IMPL(rlhf_ext, CUDA, library) { implement_ops(library); }

PYBIND11_MODULE(_cuda, module) {
  module.def("probe", [](int device) {
    const torch::stable::accelerator::DeviceGuard guard(device);
    return cuda::probe();
  });
}

}  // namespace rlhf::bindings
