"""Builds and loads the CUDA kernels for the host. See docs/testing.md."""

import ctypes
import functools
import os
import platform
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch
from filelock import FileLock

from build_tools import targets
from build_tools.graph import CXX, ROOT, Graph
from rlhf_ext import _backend

HERE = Path(__file__).parent
# Few, so that small inputs reach the paths that a full card takes.
MULTIPROCESSORS = 4
# "address" or "thread", in the processes that `sanitized` starts.
SANITIZER = os.environ.get("RLHF_EXT_TEST_SANITIZER")
# The linear ops are Python code, which finds the emulated kernels through `_backend.ops`.
_IN_PYTHON = {name: op for name, op in vars(_backend.ops).items() if name.startswith("output_")}
_OP_NAMES = [name for name in vars(_backend.ops) if name not in _IN_PYTHON]


def build(sanitizer):
    graph = Graph(ROOT / "build" / "emulation")
    include = f"-I{HERE / 'include'}"
    shared = targets.bindings(graph)
    shared += graph.compile("runtime", [HERE / "runtime.cpp"], ["-O2", include])
    shared += graph.compile("runtime", [HERE / "backend.cpp"], [*targets.TORCH_FLAGS, include])

    name = sanitizer or "plain"
    instrument = [f"-fsanitize={sanitizer}", "-g1"] if sanitizer else []
    flags = ["-O1", include, "-fsanitize=alignment", *instrument, "-x", "c++"]
    objects = graph.compile(name, [*targets.CUDA_SOURCES, HERE / "planted.cu"], flags)
    if sanitizer == "address":
        widest = targets.INSTRUCTION_SETS[_backend.cpu.instruction_sets()[-1]]
        # At -O1, GCC would not fuse the multiply-adds that it does in the real build.
        fused = ["-ffp-contract=fast", "-fexpensive-optimizations"]
        flags = ["-O1", *fused, *instrument, *widest, "-DRLHF_ISA=sanitized"]
        objects += graph.compile("address-cpu", targets.CPU_SOURCES, flags)
    output = graph.directory / f"{name}.so"
    graph.link(output, shared + objects, [*instrument, *targets.TORCH_LIBRARIES])
    with FileLock(graph.directory.with_suffix(".lock")):  # Parallel test workers share the folder.
        graph.run()
    return output


@functools.cache
def library():
    # A sanitized process finds its library built: a compiler must not inherit the preload.
    loaded = ctypes.CDLL(os.environ["RLHF_EXT_TEST_LIBRARY"] if SANITIZER else build(None))
    loaded.emulation_launches.restype = ctypes.c_char_p
    loaded.emulation_run_planted.restype = ctypes.c_char_p
    return loaded


@functools.cache
def ops():
    """What takes the place of `_backend.ops`."""
    library()
    registry = torch.library.Library("rlhf_ext_emulated", "IMPL")
    for name in _OP_NAMES:
        registry.impl(name, torch.library.fallthrough_kernel, "Autograd")
    overloads = {name: getattr(torch.ops.rlhf_ext_emulated, name).default for name in _OP_NAMES}
    return SimpleNamespace(registry=registry, **overloads, **_IN_PYTHON)


def configure(multiprocessors=MULTIPROCESSORS, skip_kernels=False):
    """Sets the card's size, reseeds the schedule and forgets earlier launches."""
    library().emulation_configure(multiprocessors, skip_kernels)


def launches():
    """(gridDim.x, gridDim.y, blockDim.x) of each launch since `configure`."""
    lines = library().emulation_launches().decode().splitlines()
    return [tuple(map(int, line.split())) for line in lines]


def run_planted(name, data, grid=(1, 1), threads=64, shared_bytes=512, on_current_stream=True):
    """Launches a kernel of planted.cu on float64 `data`; returns the error, or None."""
    pointer = ctypes.c_void_p(data.data_ptr())
    error = library().emulation_run_planted(
        name.encode(), pointer, *grid, threads, shared_bytes, on_current_stream
    )
    return error and error.decode()


def sanitized(sanitizer, command):
    """Runs `command`, a Python process that uses this module, under a sanitizer."""

    def path_of(name):
        found = subprocess.check_output([*CXX, f"-print-file-name={name}"], text=True)
        return found.strip()

    runtime = path_of("libasan.so" if sanitizer == "address" else "libtsan.so")
    environment = {
        **os.environ,
        "RLHF_EXT_TEST_SANITIZER": sanitizer,
        "RLHF_EXT_TEST_LIBRARY": str(build(sanitizer)),
        # The C++ library too, or the sanitizer finds no __cxa_throw to wrap.
        "LD_PRELOAD": f"{runtime} {path_of('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "TSAN_OPTIONS": "halt_on_error=1:report_thread_leaks=0",
        # OpenMP's own synchronisation is invisible to ThreadSanitizer.
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    # Older sanitizers cannot lay out their shadow memory under newer kernels' randomisation.
    fixed_layout = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_layout, "true"], capture_output=True).returncode == 0:
        command = [*fixed_layout, *command]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
