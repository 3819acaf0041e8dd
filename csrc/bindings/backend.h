// All that differs between the CPU module and the CUDA module. Each defines these once, and the
// rest of bindings/ is linked into both unchanged.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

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

// Takes the private ops of torch.ops.rlhf_ext. Options travel as integers, and "none" as infinity.
//
// Torch wants an op's schema once, and its function once for each back end. A Registry passes on
// one or the other, so that the two can be written side by side.
struct Registry {
  Library& library;
  bool schemas;

  template <class Boxed>
  void add(const std::string& name, const std::string& signature, Boxed function) const {
    schemas ? library.def((name + signature).c_str()) : library.impl(name.c_str(), function);
  }
};

void add_advantages(const Registry& registry);
void add_whiten(const Registry& registry);
void add_kl_rewards(const Registry& registry);
void add_losses(const Registry& registry);
void add_vocabulary(const Registry& registry);
void add_named_rows(const Registry& registry);
void add_sampling(const Registry& registry);

inline void add_ops(const Registry& registry) {
  add_advantages(registry);
  add_whiten(registry);
  add_kl_rewards(registry);
  add_losses(registry);
  add_vocabulary(registry);
  add_named_rows(registry);
  add_sampling(registry);
}

inline void define_ops(Library& library) { add_ops({library, true}); }
inline void implement_ops(Library& library) { add_ops({library, false}); }

}  // namespace rlhf::bindings
