// All that differs between the CPU module and the CUDA module. Each defines these once, and the
// rest of bindings/ is linked into both unchanged.
#pragma once

#include <torch/csrc/stable/library.h>

#include "common/kernels.h"

namespace rlhf::bindings {

using Library = torch::stable::detail::StableLibrary;

namespace backend {

const Kernels& kernels();

// The current stream of a device, or null on the CPU.
void* stream(int device);

// Told of every output and all scratch memory before a kernel sees it.
void allocated(void* data, int64_t bytes);

}  // namespace backend

void define_ops(Library& library);

void implement_advantages(Library& library);
void implement_whiten(Library& library);
void implement_kl_rewards(Library& library);
void implement_losses(Library& library);
void implement_vocabulary(Library& library);

inline void implement_ops(Library& library) {
  implement_advantages(library);
  implement_whiten(library);
  implement_kl_rewards(library);
  implement_losses(library);
  implement_vocabulary(library);
}

}  // namespace rlhf::bindings
