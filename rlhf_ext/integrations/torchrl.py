"""TorchRL's `GAE` and `VTrace` modules, with a kernel in place of their loops."""

import functools
import importlib
from types import CellType, FunctionType
from typing import Any

import torch

from rlhf_ext.integrations._counts import note_left, say
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._probes import rollouts as _cases
from rlhf_ext.integrations._torchrl_estimates import gae, v_trace

__all__ = ["GAE", "VTrace"]

_HOST = Host("torchrl", "torchrl", "0.14.1")
_FUNCTIONAL = "torchrl.objectives.value.functional"
_OURS = {
    name: _HOST.replaces(f"{_FUNCTIONAL}:{name}", cases, optional=ours is v_trace)(ours)
    for name, ours, cases in (
        ("generalized_advantage_estimate", gae, _cases.torchrl_gae),
        ("vec_generalized_advantage_estimate", gae, _cases.torchrl_gae),
        ("vtrace_advantage_estimate", v_trace, _cases.torchrl_vtrace),
    )
}
_HOST.verify()
_CHANGED = f"in {_HOST} it is not as it was tested"
_modules: Any = importlib.import_module("torchrl.objectives.value")


def _calling_ours(function: Any) -> Any:
    """Copies a TorchRL method, decorators included, so that it calls our estimate instead.

    TorchRL has no hook for that, so the copy finds ours under the names of TorchRL's functions. The
    rest stays TorchRL's code, and its own GAE is unchanged.
    """
    names, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        found = not _OURS.keys().isdisjoint(function.__code__.co_names)
        names = names | _OURS
    else:
        found = any(cell.cell_contents is inner for cell in cells or ())
        ours = CellType(_calling_ours(inner))
        cells = tuple(ours if cell.cell_contents is inner else cell for cell in cells or ())
    if not found:
        raise _HOST.mismatch([function.__qualname__])
    copy = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def _unless_compiling(theirs: Any) -> Any:
    # torch.compile would look for the copy's names in the module that it came from.
    ours = torch.compiler.disable(_calling_ours(theirs))
    name = f"torchrl.{theirs.__qualname__}"

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return ours(self, *args, **kwargs)
        note_left(name, "it runs under torch.compile")
        return theirs(self, *args, **kwargs)

    method.__doc__ = theirs.__doc__
    return method


class GAE(_modules.GAE):  # type: ignore[misc]
    """TorchRL's `GAE`, with the same arguments, by `rollout_gae` or for a gradient `reverse_scan`.

    16-bit values, `torch.compile` and CUDA graphs run TorchRL's own estimate.
    """

    forward = _unless_compiling(_modules.GAE.forward)
    value_estimate = _unless_compiling(_modules.GAE.value_estimate)


class VTrace(_modules.VTrace):  # type: ignore[misc]
    """TorchRL's `VTrace`, with the same arguments, by `vtrace`. See `GAE` for the rest."""

    # A release in which this one cannot be reached must not lose `GAE`.
    try:
        forward = _unless_compiling(_modules.VTrace.forward)
    except ImportError:
        say(f"VTrace is left to the trainer: {_CHANGED}")
        note_left("torchrl.VTrace.forward", _CHANGED)
