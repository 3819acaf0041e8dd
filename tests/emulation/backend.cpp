// The real bindings on the emulated kernels, as torch.ops.rlhf_ext_emulated, for CPU tensors.
#include "bindings/backend.h"

#include <cuda_runtime.h>

#include "cuda/ops.h"

// Only the AddressSanitizer build has the CPU kernels, so that it can watch them too.
namespace rlhf::sanitized {
extern __attribute__((weak)) const Kernels kKernels;
}

namespace rlhf::bindings {

static const Kernels* chosen = &cuda::kKernels;

const Kernels& backend::kernels() { return *chosen; }
void* backend::stream(int) { return emulation::kCurrentStream; }

// NaN in every floating-point type: what a kernel forgets to write cannot pass for a result.
void backend::allocated(void* data, int64_t bytes) {
  if (bytes > 0) memset(data, 0xff, bytes);
}

STABLE_TORCH_LIBRARY(rlhf_ext_emulated, library) { define_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(rlhf_ext_emulated, CPU, library) { implement_ops(library); }

extern "C" __attribute__((visibility("default"))) void emulation_use_cpu_kernels(bool cpu) {
  chosen = cpu ? &sanitized::kKernels : &cuda::kKernels;
}

}  // namespace rlhf::bindings
