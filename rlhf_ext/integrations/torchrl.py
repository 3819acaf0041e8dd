"""TorchRL's `GAE` module, with the advantages from one kernel."""

import functools
import importlib
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import rollout_gae
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._serving import or_host, require, require_plain, require_wide

__all__ = ["GAE"]

_HOST = Host("torchrl", "torchrl", "0.14.1")
_FUNCTIONAL = "torchrl.objectives.value.functional"
_THEIRS = _HOST.load(
    {
        f"{_FUNCTIONAL}:generalized_advantage_estimate": "a6178f00",
        f"{_FUNCTIONAL}:vec_generalized_advantage_estimate": "0da9298f",
    }
)
_Base: Any = importlib.import_module("torchrl.objectives.value").GAE


def _estimate(
    gamma: Tensor,
    lmbda: Tensor,
    value: Tensor,
    next_value: Tensor,
    reward: Tensor,
    *,
    done: Tensor,
    terminated: Tensor,
    time_dim: int,
) -> tuple[Tensor, Tensor]:
    # Reading gamma from a GPU waits for it, which a CUDA graph cannot do.
    require(not (reward.is_cuda and torch.cuda.is_current_stream_capturing()))
    require(not torch._C._are_functorch_transforms_active())
    require_plain(done, terminated, gamma, lmbda, value, next_value, reward)
    require(gamma.dim() == lmbda.dim() == 0 and reward.dim() >= 2)
    require(require_wide(reward, value) == value.dtype == next_value.dtype)
    require(done.dtype == terminated.dtype == torch.bool)
    require(next_value.shape == done.shape == terminated.shape)
    # TorchRL cuts the trace at `done` alone, even should `terminated` be set without it.
    return rollout_gae(
        reward,
        value,
        next_value.masked_fill(terminated, 0),
        terminated & done,
        done,
        dim=time_dim,
        gamma=gamma.item(),
        lam=lmbda.item(),
    )


def _calling_ours(function: Any) -> Any:
    """Copies a TorchRL method, decorators included, so that it calls our estimate instead.

    TorchRL has no hook for that, so the copy finds ours under the names of TorchRL's functions. The
    rest stays TorchRL's code, and its own GAE is unchanged.
    """
    names, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        found = not _THEIRS.keys().isdisjoint(function.__code__.co_names)
        names = names | {name: or_host(theirs)(_estimate) for name, theirs in _THEIRS.items()}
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

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (theirs if torch.compiler.is_compiling() else ours)(self, *args, **kwargs)

    method.__doc__ = theirs.__doc__
    return method


class GAE(_Base):  # type: ignore[misc]
    """TorchRL's `GAE`, with the same arguments, computed by `rollout_gae`.

    Per-step discounts, 16-bit values, gradients (`differentiable=True`), `torch.compile` and CUDA
    graphs run TorchRL's own estimate.
    """

    forward = _unless_compiling(_Base.forward)
    value_estimate = _unless_compiling(_Base.value_estimate)
