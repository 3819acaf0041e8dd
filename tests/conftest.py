import collections

import pytest
import torch

import rlhf_ext
from rlhf_ext import _backend
from tests import emulation

BUILDING = ("test_emulation", "test_nvcc")  # Their slow tests are the longest.
CPU = [f"cpu-{name}" for name in _backend.cpu.instruction_sets()]
EVERY_BACKEND = [*CPU, "reference", "emulated", "cuda"]
if emulation.SANITIZER == "address":
    EVERY_BACKEND = ["emulated", "sanitized-cpu"]
elif emulation.SANITIZER:
    EVERY_BACKEND = ["emulated"]


class Backend:
    """The ops of one back end. Tests give them CPU tensors and get CPU tensors back."""

    def __init__(self, name):
        self.name = name
        self.module = rlhf_ext.reference if name == "reference" else rlhf_ext
        self.device = torch.device("cuda" if name == "cuda" else "cpu")
        # Whether bad values in a tensor raise, or turn the results to NaN.
        self.raises = name not in ("emulated", "cuda")

    def __getattr__(self, op):
        function = getattr(self.module, op)
        if self.device.type == "cpu":
            return function

        def on_device(*args, **kwargs):
            kwargs = {key: self.send(value) for key, value in kwargs.items()}
            return _to_cpu(function(*map(self.send, args), **kwargs))

        return on_device

    def send(self, value):
        """Moves a tensor with its strides and alignment, which `to` would tidy up."""
        if not isinstance(value, torch.Tensor):
            return value
        if value.numel() == 0 or (value.is_contiguous() and value.storage_offset() == 0):
            return value.to(self.device)
        return _SendView.apply(value, self.device)


class _SendView(torch.autograd.Function):
    @staticmethod
    def forward(ctx, view, device):
        whole = view.new_empty(0).set_(view.untyped_storage()).to(device)
        return whole.as_strided(view.shape, view.stride(), view.storage_offset())

    @staticmethod
    def backward(ctx, gradient):
        return gradient.cpu(), None


def _to_cpu(result):
    if isinstance(result, dict):
        return {key: value.cpu() for key, value in result.items()}
    return tuple(map(_to_cpu, result)) if isinstance(result, tuple) else result.cpu()


def _activate(name, monkeypatch):
    if name.startswith("cpu-"):
        _backend.cpu.use_instruction_set(name.removeprefix("cpu-"))
    elif name in ("emulated", "sanitized-cpu"):
        monkeypatch.setattr(_backend, "ops", emulation.ops())
        emulation.library().emulation_use_cpu_kernels(name == "sanitized-cpu")
        monkeypatch.setattr(_backend, "on_host", lambda _: name == "sanitized-cpu")
        emulation.configure()
    elif name == "cuda":
        assert _backend.obstacle(torch.device("cuda", 0)) is None
    return Backend(name)


def _with_marks(names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * (name == "cuda")) for name in names]


@pytest.fixture(params=_with_marks(EVERY_BACKEND))
def ops(request, monkeypatch):
    """Every back end in turn."""
    return _activate(request.param, monkeypatch)


@pytest.fixture(params=_with_marks([name for name in EVERY_BACKEND if name != "reference"]))
def kernels(request, monkeypatch):
    """Every compiled back end in turn."""
    return _activate(request.param, monkeypatch)


@pytest.fixture
def emulated(monkeypatch):
    return _activate("emulated", monkeypatch)


@pytest.fixture(params=_with_marks(["cpu", "cuda"]))
def device(request):
    """Each device that torch itself dispatches to our kernels."""
    return torch.device(request.param)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the command on a toy model with a toy reward, into `tmp_path / "run"`."""
    from rlhf_ext._cli import main
    from tests.train import toys  # Not at the top: the tests of the ops run without transformers.

    usual = toys.flags(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*flags):
        has_reward = any(flag.partition("=")[0] == "--reward" for flag in flags)
        kept = [flag for flag in usual if not (has_reward and flag.startswith("--reward="))]
        return main([*kept, "--out", "run", *flags])

    return run


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    threads, instruction_set = torch.get_num_threads(), _backend.cpu.instruction_set()
    yield
    torch.set_num_threads(threads)
    _backend.cpu.use_instruction_set(instruction_set)


def _thin_out(items):
    """Of a `mostly_slow` test's cases, marks all but every fifth on each back end as slow."""
    seen = collections.Counter()
    for item in (item for item in items if item.get_closest_marker("mostly_slow")):
        given = item.callspec.params
        key = item.path, item.originalname, *map(given.get, ("ops", "kernels", "device"))
        if seen[key] % 5:
            item.add_marker("slow")
        seen[key] += 1


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    """Tests that need a GPU are left out where there is none, and counted as deselected.

    Slow tests go first, so that no worker is left with one when the others have finished.
    """
    _thin_out(items)
    items.sort(
        key=lambda item: (item.path.stem not in BUILDING, not item.get_closest_marker("slow"))
    )
    if torch.cuda.is_available():
        return
    needing = [item for item in items if item.get_closest_marker("gpu")]
    config.hook.pytest_deselected(items=needing)
    items[:] = [item for item in items if not item.get_closest_marker("gpu")]
