// rlhf_ext._cpu: defines the ops, and chooses their CPU kernels' instruction set.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>

#include "bindings/backend.h"

namespace rlhf {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace bindings {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those this processor and its operating system support, best last. The features tested are the
// ones that INSTRUCTION_SETS in build_tools/targets.py turns on.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets{{"portable", &portable::kKernels}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", &avx2::kKernels});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &avx512::kKernels});
  }
#endif
  return sets;
}

const std::vector<InstructionSet> kSupported = detect();
std::atomic<const InstructionSet*> current{&kSupported.back()};

std::vector<std::string> supported() {
  std::vector<std::string> names;
  for (const InstructionSet& set : kSupported) names.push_back(set.name);
  return names;
}

void use(const std::string& name) {
  for (const InstructionSet& set : kSupported) {
    if (name == set.name) return current.store(&set);
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

}  // namespace

const Kernels& backend::kernels() { return *current.load()->kernels; }
void* backend::stream(int) { return nullptr; }
void backend::allocated(void*, int64_t) {}

STABLE_TORCH_LIBRARY(rlhf_ext, library) { define_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(rlhf_ext, CPU, library) { implement_ops(library); }

PYBIND11_MODULE(_cpu, module) {
  module.attr("compiler") = __VERSION__;
  module.attr("torch_version") = RLHF_TORCH_VERSION;
  module.def("instruction_sets", &supported);
  module.def("instruction_set", [] { return current.load()->name; });
  module.def("use_instruction_set", &use);
}

}  // namespace bindings
}  // namespace rlhf
