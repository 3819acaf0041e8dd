"""nvcc compiles every kernel for every default architecture, in registers alone."""

import os
import subprocess

import pytest

from build_tools.graph import ROOT, Graph
from build_tools.nvcc import NoCudaError, choose_architectures, find_nvcc
from build_tools.targets import CUDA_SOURCES

STRICT = "-Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage"

SPILLER = """
__global__ void __launch_bounds__(1024, 1) spill(volatile double* data) {
  double held[80];
#pragma unroll
  for (int i = 0; i < 80; ++i) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 80; ++i) data[i] = held[79 - i];
}
"""


@pytest.fixture
def compile_strictly(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setenv("NVCCFLAGS", STRICT)
    try:
        nvcc = find_nvcc()
    except NoCudaError as reason:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(reason))

    def run(sources, directory):
        graph = Graph(directory)
        graph.compile_cuda(nvcc, sources)
        graph.run()

    return run


@pytest.mark.slow
def test_no_kernel_spills(compile_strictly):
    directory = ROOT / "build" / "strict"
    compile_strictly(CUDA_SOURCES, directory)
    assert len(list(directory.glob("cuda/*.o"))) >= len(CUDA_SOURCES) > 0


def test_a_planted_spill_fails(compile_strictly, tmp_path, capfd):
    (tmp_path / "spill.cu").write_text(SPILLER)
    with pytest.raises(subprocess.CalledProcessError):
        compile_strictly([tmp_path / "spill.cu"], tmp_path)
    assert "spilled" in capfd.readouterr().out


CUDA_12, CUDA_13 = {50, 70, 75, 80, 86, 89, 90}, {75, 80, 86, 89, 90, 100, 120}


@pytest.mark.parametrize(
    ("arch_list", "known", "expected"),
    [
        ("", CUDA_12, ("7.0", "7.5", "8.0", "9.0+PTX")),
        (" ", CUDA_13, ("7.5", "8.0", "9.0+PTX", "10.0", "12.0")),
        ("8.6;9.0a 12.0+PTX;8.6", CUDA_13, ("8.6", "9.0a", "12.0+PTX")),
        ("Ampere;Hopper", CUDA_13, ("8.0", "8.6+PTX", "9.0+PTX")),
        # Containers set long lists, for torch itself.
        ("5.0 7.5 9.0+PTX", CUDA_12, ("7.5", "9.0+PTX")),
    ],
)
def test_the_architecture_list(arch_list, known, expected):
    assert choose_architectures(arch_list, known) == expected


@pytest.mark.parametrize("arch_list", ["5.0", "sm_90", "9.0 13.7"])
def test_a_bad_architecture_list(arch_list):
    with pytest.raises(ValueError, match=r"TORCH_CUDA_ARCH_LIST holds .* 7\.0, 7\.5"):
        choose_architectures(arch_list, CUDA_12)
