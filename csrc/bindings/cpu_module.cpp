// rlhf_ext._cpu: defines the ops, and chooses their CPU kernels' instruction set.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <atomic>

#include "bindings/backend.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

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

constexpr uintptr_t kHugePage = 2 << 20;
constexpr int64_t kHugePagesFrom = 2 * kHugePage;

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
  unsigned eax, ebx, ecx, edx;  // Older clangs' builtin does not know F16C.
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !f16c) return sets;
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

// A fresh output of some megabytes takes longer to fault in, 4 KB at a time, than to compute. NumPy
// asks for huge pages from the same size on. It is only advice, and refusing it is harmless.
void backend::allocated([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kHugePagesFrom) return;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

STABLE_TORCH_LIBRARY(rlhf_ext, library) { define_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(rlhf_ext, CPU, library) { implement_ops(library); }

PYBIND11_MODULE(_cpu, module) {
  module.attr("compiler") = __VERSION__;
  module.attr("torch_version") = RLHF_TORCH_VERSION;
  module.def("instruction_sets", &supported);
  module.def("instruction_set", [] { return current.load()->name; });
  module.def("use_instruction_set", &use);
  // For the benchmarks' floor, which must allocate as the ops do.
  module.attr("huge_pages_from") = kHugePagesFrom;
  module.def("ask_for_huge_pages", [](uintptr_t address, int64_t bytes) {
    backend::allocated(reinterpret_cast<void*>(address), bytes);
  });
}

}  // namespace bindings
}  // namespace rlhf
