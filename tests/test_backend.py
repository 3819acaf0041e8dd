"""Importing, and what happens where there are no kernels."""

import os
import pickle
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rlhf_ext
from rlhf_ext import _backend
from rlhf_ext._cli import main
from tests.calls import OPS, arguments, every_op, results
from tests.recording import recorded_calls


def python(script, cwd=None, **environment):
    command = [sys.executable, "-c", script]
    environment = {**os.environ, **environment}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture
def unwarned(monkeypatch):
    monkeypatch.setattr(_backend, "_served", {})
    monkeypatch.setattr(_backend, "_warned", set())


@pytest.mark.slow
def test_importing_loads_only_torch_and_the_extension():
    result = python(
        "import sys, torch; before = set(sys.modules); import rlhf_ext; "
        "new = {m for m in set(sys.modules) - before if m.split('.')[0] not in "
        "sys.stdlib_module_names}; "
        "print([m for m in new if not m.startswith('rlhf_ext') or 'train' in m], "
        "torch.cuda.is_initialized())"
    )
    assert result.stdout == "[] False\n", result.stderr


@pytest.mark.slow
def test_a_missing_cpu_extension_is_an_import_error(tmp_path):
    source = Path(rlhf_ext.__file__).parent
    shutil.copytree(source, tmp_path / "rlhf_ext", ignore=shutil.ignore_patterns("*.so"))
    # Not through site-packages' hooks, where an editable install would find the real one.
    result = python(
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f)]; "
        "import rlhf_ext",
        cwd=tmp_path,
    )
    assert "ImportError: rlhf_ext's compiled CPU extension did not load" in result.stderr


@pytest.mark.slow
def test_the_instruction_set_can_be_chosen():
    script = "from rlhf_ext._cli import main; main(['info'])"
    assert "compiled portable kernels" in python(script, RLHF_EXT_CPU="portable").stdout
    assert "RLHF_EXT_CPU is 'sse9', but" in python(script, RLHF_EXT_CPU="sse9").stderr


def test_info(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    best = _backend.cpu.instruction_sets()[-1]
    built = _backend.cuda_build.get("architectures", "not built")
    for expected in (rlhf_ext.__version__, torch.__version__, f"compiled {best} kernels", built):
        assert expected in text


def test_another_device_runs_the_reference_with_one_warning(unwarned):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in OPS:
            found = results(getattr(rlhf_ext, name), name, arguments(name, device="meta"))
            assert all(t.is_meta for t in found)
    (warning,) = caught
    assert "not for meta" in str(warning.message)
    assert warning.filename.endswith("calls.py")


@every_op
def test_the_reference_runs_no_kernel_and_is_a_function_of_its_own(name):
    function = getattr(rlhf_ext.reference, name)
    assert recorded_calls(lambda: results(function, name, arguments(name))) == []
    assert recorded_calls(lambda: results(getattr(rlhf_ext, name), name, arguments(name)))
    assert pickle.loads(pickle.dumps(function)) is function
    assert "in plain PyTorch" in function.__doc__


def test_no_warning_while_compiling(unwarned):
    compiled = torch.compile(rlhf_ext.whiten, fullgraph=True, backend="eager")
    assert compiled(torch.ones(3, device="meta")).is_meta
    assert not _backend._warned


def test_the_cause_and_the_cure(monkeypatch):
    monkeypatch.setattr(_backend, "cuda_build", {"not_built": "nvcc was not found"})
    module, cause = _backend._load_cuda()
    assert module is None
    assert "built without CUDA (nvcc was not found); put nvcc on PATH" in cause

    monkeypatch.setattr(_backend, "cuda_build", {"nvcc": "13.0", "architectures": "9.0"})
    monkeypatch.setattr(_backend, "_cuda", SimpleNamespace(probe=lambda _: "no kernel image"))
    cause = _backend.obstacle(torch.device("cuda", 1))
    assert "for 9.0, do not load on cuda:1 (no kernel image)" in cause
    assert "TORCH_CUDA_ARCH_LIST" in cause
