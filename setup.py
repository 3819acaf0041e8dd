"""Hands the two extension modules to ninja; everything else is in pyproject.toml."""

import json
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from build_tools.nvcc import NoCudaError, Nvcc, find_nvcc

CPU, CUDA = "rlhf_ext._cpu", "rlhf_ext._cuda"

nvcc: Nvcc | None
try:
    nvcc = find_nvcc()
    cuda_record = {"nvcc": nvcc.release, "architectures": " ".join(nvcc.architectures)}
except NoCudaError as reason:
    nvcc = None
    cuda_record = {"not_built": str(reason)}


class BuildWithNinja(build_ext):
    """Builds the CPU module, and the CUDA module if there is an nvcc."""

    def build_extensions(self) -> None:
        # Imported late: making an sdist or the metadata needs neither torch nor ninja.
        from build_tools import targets
        from build_tools.graph import Graph

        # Not build_temp, which an editable install throws away: this keeps rebuilds incremental.
        graph = Graph(Path("build", f"ninja-{sys.implementation.cache_tag}"))
        built = {e.name: graph.directory / f"{e.name}.so" for e in self.extensions}
        shared = targets.bindings(graph)
        targets.cpu_module(graph, shared, built[CPU])
        if nvcc:
            targets.cuda_module(graph, shared, built[CUDA], nvcc)
        else:
            self.warn(f"building rlhf_ext for the CPU only: {cuda_record['not_built']}")
            Path(self.get_ext_fullpath(CUDA)).unlink(missing_ok=True)
        graph.run()
        for name, path in built.items():
            self.mkpath(str(Path(self.get_ext_fullpath(name)).parent))
            self.copy_file(str(path), self.get_ext_fullpath(name))

    def run(self) -> None:
        self.force = True  # What an earlier build left may be newer, and for other cards.
        super().run()
        # Beside the module, not in it: a CPU-only torch cannot load that to ask.
        record = Path(self.get_ext_fullpath(CPU)).with_name("_cuda.json")
        record.write_text(json.dumps(cuda_record))


setup(
    ext_modules=[Extension(name, []) for name in ([CPU, CUDA] if nvcc else [CPU])],
    cmdclass={"build_ext": BuildWithNinja},
)
