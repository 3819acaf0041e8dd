"""What goes into the two extension modules."""

import importlib.metadata
import importlib.util
import platform
import sys
import sysconfig
from pathlib import Path

import pybind11

from build_tools.graph import CSRC, Graph
from build_tools.nvcc import Nvcc

# Portable comes first: of inline functions that several objects hold, the linker keeps the first.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *(f"-mavx512{feature}" for feature in ("f", "dq", "bw", "vl")),
    ]

# Neither of the -fno flags changes a result: they drop errno and exception flags, which would
# keep loops with a selection from vectorising.
KERNEL_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]
CPU_SOURCES = sorted((CSRC / "cpu").glob("*.cpp"))
CUDA_SOURCES = sorted((CSRC / "cuda").glob("*.cu"))

# Found without importing torch: only its headers and one library are needed.
_spec = importlib.util.find_spec("torch")
if _spec is None or _spec.origin is None:
    raise ModuleNotFoundError("building rlhf_ext without isolation needs torch installed")
_TORCH = Path(_spec.origin).parent

TORCH_FLAGS = [
    "-O2",
    f"-isystem{_TORCH / 'include'}",
    # Only the stable ABI as of torch 2.10, so that a build outlives the torch it was made with.
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
]
# No run path: `import torch` has already loaded these. libtorch leads to libtorch_cuda, if any.
TORCH_LIBRARIES = [
    f"-L{_TORCH / 'lib'}",
    *([] if sys.platform == "darwin" else ["-Wl,--no-as-needed", "-Wl,--exclude-libs,ALL"]),
    "-ltorch",
    "-ltorch_cpu",
]
_MODULE_FLAGS = [
    # First: torch bundles a pybind11, which in some releases refuses the stable ABI.
    f"-isystem{pybind11.get_include()}",
    *TORCH_FLAGS,
    f"-isystem{sysconfig.get_path('include')}",
]


def bindings(graph: Graph) -> list[str]:
    """The objects that every back end links."""
    sources = sorted((CSRC / "bindings").glob("*.cpp"))
    return graph.compile("bindings", [s for s in sources if "_module" not in s.name], TORCH_FLAGS)


def cpu_module(graph: Graph, shared: list[str], output: Path) -> None:
    version = f'-DRLHF_TORCH_VERSION="{importlib.metadata.version("torch")}"'
    objects = graph.compile("module", [CSRC / "bindings/cpu_module.cpp"], [*_MODULE_FLAGS, version])
    objects += shared
    for name, flags in INSTRUCTION_SETS.items():
        objects += graph.compile(name, CPU_SOURCES, [*KERNEL_FLAGS, *flags, f"-DRLHF_ISA={name}"])
    graph.link(output, objects, TORCH_LIBRARIES)


def cuda_module(graph: Graph, shared: list[str], output: Path, nvcc: Nvcc) -> None:
    source = CSRC / "bindings/cuda_module.cpp"
    objects = graph.compile("module", [source], [*_MODULE_FLAGS, "-DUSE_CUDA"])
    objects += shared + graph.compile_cuda(nvcc, CUDA_SOURCES)
    # A static runtime of our own: torch's may be of another major version.
    runtime = [f"-L{directory}" for directory in nvcc.library_dirs]
    runtime += ["-lcudart_static", "-ldl", "-lrt", "-lpthread"]
    graph.link(output, objects, [*TORCH_LIBRARIES, *runtime])
