"""A build described to ninja.

torch.utils.cpp_extension cannot give each file flags of its own, which choosing the instruction
set at run time needs, and will not build CUDA beside a CPU-only torch.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from io import StringIO
from pathlib import Path

from ninja import BIN_DIR
from ninja.ninja_syntax import Writer, escape

from build_tools.nvcc import Nvcc

ROOT = Path(__file__).resolve().parent.parent
CSRC = ROOT / "csrc"
CXX = shlex.split(os.environ.get("CXX", "c++"))

_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]


class Graph:
    """The compile and link steps of one build, which `run` hands to ninja."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self._text = StringIO()
        self._writer = Writer(self._text, width=10_000)
        self._writer.rule(
            "compile",
            "$tool -MD -MF $out.d -c $in -o $out",
            description="compiling $out",
            depfile="$out.d",
            deps="gcc",
        )
        self._writer.rule("link", "$tool $in $libraries -o $out", description="linking $out")

    def compile(self, group: str, sources: Sequence[Path], flags: Sequence[str]) -> list[str]:
        """Host objects, kept apart by `group` so that a source can be compiled several ways."""
        common = ["-std=c++20", "-Wall", "-Wextra", *_HOST_FLAGS, f"-I{CSRC}"]
        user = shlex.split(os.environ.get("CXXFLAGS", ""))
        return self._objects(group, sources, [*CXX, *common, *flags, *user])

    def compile_cuda(self, nvcc: Nvcc, sources: Sequence[Path]) -> list[str]:
        host = [f"-Xcompiler={flag}" for flag in _HOST_FLAGS]
        if "CXX" in os.environ:
            host.append(f"-ccbin={CXX[-1]}")
        user = shlex.split(os.environ.get("NVCCFLAGS", ""))
        tool = [nvcc.path, "-std=c++17", "-O3", f"-I{CSRC}", *host, *nvcc.gencode(), *user]
        return self._objects("cuda", sources, tool)

    def link(self, output: Path, objects: Sequence[str], libraries: Sequence[str]) -> None:
        # Python's symbols come from the interpreter that loads the module.
        lookup = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        user = shlex.split(os.environ.get("LDFLAGS", ""))
        variables = {
            "tool": _command([*CXX, "-shared", *lookup, *user]),
            "libraries": _command(libraries),
        }
        self._writer.build(str(output.resolve()), "link", list(objects), variables=variables)

    def run(self, *targets: Path) -> None:
        """Brings `targets`, or everything, up to date."""
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "build.ninja").write_text(self._text.getvalue())
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        names = [str(target.resolve()) for target in targets]
        subprocess.run([Path(BIN_DIR, "ninja"), *jobs, *names], cwd=self.directory, check=True)

    def _objects(self, group: str, sources: Sequence[Path], tool: Sequence[str]) -> list[str]:
        objects = [f"{group}/{source.stem}.o" for source in sources]
        for source, name in zip(sources, objects, strict=True):
            self._writer.build(name, "compile", str(source), variables={"tool": _command(tool)})
        return objects


def _command(words: Sequence[str]) -> str:
    return str(escape(shlex.join(words)))
