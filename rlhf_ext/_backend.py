"""Loads the compiled modules, and decides which devices get their kernels."""

import importlib
import json
import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

import torch

from rlhf_ext._torch_private import is_fake, is_recording, is_transformed

try:
    import rlhf_ext._cpu as cpu
except ImportError as error:
    raise ImportError(
        f"rlhf_ext's compiled CPU extension did not load from {Path(__file__).parent}: {error}. "
        "If that is a source checkout, start Python in another folder or install with "
        "`pip install -e .`; otherwise reinstall rlhf_ext with torch 2.10 or later."
    ) from error

if _wanted := os.environ.get("RLHF_EXT_CPU"):
    if _wanted not in cpu.instruction_sets():
        raise ImportError(
            f"RLHF_EXT_CPU is {_wanted!r}, but this processor runs: "
            + ", ".join(cpu.instruction_sets())
        )
    cpu.use_instruction_set(_wanted)

# How the CUDA module was built. The keys are "nvcc" and "architectures", or else "not_built".
cuda_build: dict[str, str] = json.loads(Path(cpu.__file__).with_name("_cuda.json").read_text())
_REBUILD = "reinstall with `pip install --force-reinstall --no-deps --no-cache-dir`"


def _load_cuda() -> tuple[ModuleType | None, str | None]:
    """Imports the CUDA module. Returns (module, None), or (None, the cause and how to fix it)."""
    if torch.version.hip:
        return None, "rlhf_ext has no kernels for ROCm"
    if "not_built" in cuda_build:
        cause = f"rlhf_ext was built without CUDA ({cuda_build['not_built']})"
        cure = f"put nvcc on PATH, name your card in TORCH_CUDA_ARCH_LIST and {_REBUILD}"
        return None, f"{cause}; {cure}"
    if not torch.version.cuda:
        return None, f"torch {torch.__version__} has no CUDA; install a CUDA build of torch"
    try:
        return importlib.import_module("rlhf_ext._cuda"), None
    except ImportError as error:
        return None, f"rlhf_ext's CUDA extension did not load ({error}); {_REBUILD}"


_cuda, no_cuda = _load_cuda()


def obstacle(device: torch.device) -> str | None:
    """Says why `device` cannot run the compiled kernels, and how to fix that. None if it can."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"rlhf_ext has kernels for CPU and CUDA tensors only, not for {device.type}"
    if _cuda is None:
        return no_cuda
    if failure := _cuda.probe(device.index):
        return (
            f"the kernels, built by nvcc {cuda_build['nvcc']} for {cuda_build['architectures']}, "
            f"do not load on {device} ({failure}); update the driver, or set TORCH_CUDA_ARCH_LIST "
            f"for this card and {_REBUILD}"
        )
    return None


_served: dict[torch.device, bool] = {}
_warned: set[str] = set()


class _Thread(threading.local):
    plain = False  # Set while an op of `rlhf_ext.reference` runs.


thread = _Thread()


def serves(tensor: torch.Tensor, differentiable: bool = True) -> bool:
    """Whether the compiled kernels can run a call on `tensor`. Warns once if its device cannot."""
    # A recording keeps the raw op and not the autograd.Function around it, so it has no gradient.
    # Under torch.func or forward-mode AD the kernels would silently drop the derivative too.
    if thread.plain or (differentiable and is_recording()) or is_transformed():
        return False
    if tensor.is_cpu:
        return True
    device = tensor.device
    if torch.compiler.is_compiling():
        # A trace can neither probe a card nor warn.
        return device.type == "cuda" and _cuda is not None
    if device not in _served:
        cause = obstacle(device)
        _served[device] = cause is None
        if cause and cause not in _warned:
            _warned.add(cause)
            warnings.warn(
                f"Using the slower plain-PyTorch ops: {cause}. To use them without this warning, "
                "call those in rlhf_ext.reference.",
                RuntimeWarning,
                stacklevel=3,
            )
    return _served[device]


# The overloads by name, which saves resolving one on every call.
ops = SimpleNamespace()
_library = torch.library.Library("rlhf_ext", "FRAGMENT")
_Fake = TypeVar("_Fake", bound=Callable[..., Any])


def fake(name: str) -> Callable[[_Fake], _Fake]:
    """Adds a compiled op to `ops`, with the function that gives its outputs' shapes and dtypes."""

    def register(function: _Fake) -> _Fake:
        setattr(ops, name, getattr(torch.ops.rlhf_ext, name).default)
        # No raw op is differentiable. Gradients come from an autograd.Function around them, which
        # costs half of what register_autograd does, and nothing when no gradient is wanted.
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"rlhf_ext::{name}", function, lib=_library)
        return function

    return register


def define(schema: str) -> Callable[[Callable[..., Any]], None]:
    """Registers a Python function as an op that torch.compile does not trace.

    The op needs a `fake` too.
    """
    name = _library.define(schema)
    return lambda body: _library.impl(name, torch.no_grad()(body), "CompositeExplicitAutograd")


def empty(like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """`like.new_empty`, in huge pages if it is large, as the kernels' own results are.

    Faulting in small pages can take a tenth of the time of the matrix product that fills them.
    """
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.is_cpu and tensor.nbytes >= cpu.huge_pages_from:
        cpu.ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def on_host(tensor: torch.Tensor) -> bool:
    """Whether this tensor's values can be read without waiting for a device."""
    return tensor.is_cpu


def has_values(tensor: torch.Tensor) -> bool:
    """Whether Python may branch on this tensor's values, which it may not in a trace."""
    return not (torch.compiler.is_compiling() or is_fake(tensor) or is_recording())


def coefficient(
    value: torch.Tensor | float | None, like: torch.Tensor
) -> tuple[torch.Tensor | None, float | None]:
    """Splits a coefficient into the ops' two arguments: (tensor, None) or (None, number)."""
    if isinstance(value, torch.Tensor):
        return value, None
    if value is not None and torch.compiler.is_compiling():
        # An op's float argument is baked into the graph; a factor of a tensor stays an input.
        return like.new_ones((), dtype=torch.float64) * value, None
    return None, value
