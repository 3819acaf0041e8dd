"""nvcc compiles every kernel for every default architecture, in registers alone."""

import itertools
import os
import re
import subprocess

import pytest

from build_tools.graph import ROOT, Graph
from build_tools.nvcc import NoCudaError, choose_architectures, find_nvcc
from build_tools.targets import CUDA_SOURCES, bindings, cuda_module

STRICT = "--keep -Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage"

# Mangled names of float32 and 16-bit kernels, and which of their accesses must be wide.
WIDE = {
    r"scan_rows_kernelIf.*Lb0EEEv": ("ld", "st"),
    r"(whiten_rows|kl_rewards|\dloss|loss_backward)_kernelIf": ("ld", "st"),
    r"vocabulary_kernel.*Float(16|32)": ("ld",),
    r"sample_tokens_kernelIf": ("ld",),
    r"vocabulary_backward_kernel.*Float(16|32)": ("ld", "st"),
}

SPILLER = """
__global__ void __launch_bounds__(1024, 1) spill(volatile double* data) {
  double held[80];
#pragma unroll
  for (int i = 0; i < 80; ++i) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 80; ++i) data[i] = held[79 - i];
}
"""


def compile_strictly(describe, directory, architectures="9.0"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_CUDA_ARCH_LIST", architectures)
        patch.setenv("NVCCFLAGS", STRICT)
        try:
            nvcc = find_nvcc()
        except NoCudaError as reason:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(reason))
        graph = Graph(directory)
        describe(graph, nvcc)
    graph.run()


@pytest.mark.slow
def test_the_module_builds_for_every_default_architecture_with_no_spill():
    directory = ROOT / "build" / "strict"

    def whole_module(graph, nvcc):
        cuda_module(graph, bindings(graph), directory / "_cuda.so", nvcc)

    compile_strictly(whole_module, directory, architectures="")


def test_no_kernel_spills_on_an_h100_and_rows_move_in_128_bits():
    directory = ROOT / "build" / "strict-90"
    compile_strictly(lambda graph, nvcc: graph.compile_cuda(nvcc, CUDA_SOURCES), directory)

    ptx = "".join((directory / f"{s.stem}.ptx").read_text() for s in CUDA_SOURCES)
    kernels = {body.split("(")[0]: body for body in ptx.split(".entry ")[1:]}
    for pattern, accesses in WIDE.items():
        matching = [name for name in kernels if re.search(pattern, name)]
        assert matching, pattern
        for name, access in itertools.product(matching, accesses):
            assert re.search(rf"\b{access}\.global\S*\.v4\.[bfu]32", kernels[name]), (name, access)


def test_a_planted_spill_fails(tmp_path, capfd):
    (tmp_path / "spill.cu").write_text(SPILLER)
    with pytest.raises(subprocess.CalledProcessError):
        compile_strictly(lambda g, nvcc: g.compile_cuda(nvcc, [tmp_path / "spill.cu"]), tmp_path)
    assert "spilled" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("cards", "expected"),
    [("8.6\\n9.0\\n8.6", ("8.6", "9.0")), ("99.0", ("8.0", "9.0+PTX")), ("6.1", None), ("", None)],
)
def test_native_builds_for_this_machines_cards(tmp_path, monkeypatch, cards, expected):
    programs = {"nvidia-smi": cards, "nvcc": "release 13.0 sm_80 sm_86 sm_90"}
    for name, output in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '{output}'")
        (tmp_path / name).chmod(0o755)
    for name in ("CUDA_HOME", "RLHF_EXT_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "native")
    monkeypatch.setenv("PATH", str(tmp_path))
    if expected:
        assert find_nvcc().architectures == expected
    else:
        with pytest.raises(NoCudaError, match="showed no GPU"):
            find_nvcc()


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
