"""Decides which calls an adapter computes. The rest go to the trainer's own code."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._errors import ArgumentError

_P = ParamSpec("_P")
_R = TypeVar("_R")


class NotServedError(ValueError):
    """The ops cannot give the trainer's own result for this call."""


def or_host(original: Callable[..., Any] | None) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Decorates an adapter's function to fall back to `original`, the trainer's own.

    It falls back if `require`, or an op's own checks, refuse the arguments, so the function must
    change nothing before it has passed them all. `original` is None for a version of the trainer
    that lacks the function.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            try:
                return function(*args, **kwargs)
            except (NotServedError, ArgumentError):
                pass  # Outside the handler, an error of the trainer's is shown alone.
            return original(*args, **kwargs)  # type: ignore[misc]

        return function if original is None else call

    return decorate


def require(condition: object) -> None:
    """Leaves the call to the trainer unless `condition` holds."""
    if not condition:
        raise NotServedError(
            "rlhf_ext cannot compute this call, and the trainer has no code for it"
        )


def require_number(value: Any) -> float:
    """Requires a single number, and returns it as a float."""
    require(isinstance(value, numbers.Real) or math.prod(getattr(value, "shape", [0])) == 1)
    return float(value)


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    return _backend.obstacle(device) is None


def require_plain(first: Tensor, *others: Tensor | None) -> None:
    """Requires ordinary tensors on a device with kernels. Only `first` may want a gradient."""
    given = [x for x in others if x is not None]
    require(
        all(type(x) in (Tensor, torch.nn.Parameter) and not x.is_nested for x in (first, *given))
    )
    require(first.is_cpu or _has_kernels(first.device))
    require(not (torch.is_grad_enabled() and any(x.requires_grad for x in given)))


def require_tokens(logits: Tensor, tokens: Tensor, mask: Tensor | None = None) -> None:
    """Requires plain logits and one id a position. Trainers differ on what more ids mean."""
    require_plain(logits, tokens, mask)
    require(tokens.dim() == logits.dim() - 1)


def require_wide(*tensors: Tensor) -> torch.dtype:
    """Requires that these promote to float32 or float64, and returns that dtype.

    In 16 bits, only the trainer's own code rounds as it does.
    """
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    require(dtype in (torch.float32, torch.float64))
    return dtype


def require_flags(mask: Tensor | None) -> None:
    """Requires a floating-point mask to hold only 0 and 1.

    Trainers multiply by the mask, so to them a fraction in it is a weight.
    """
    if mask is not None and mask.is_floating_point():
        require(torch.equal(mask, mask * mask))


def softmax_dtype(logits: Tensor) -> torch.dtype:
    """The dtype of the trainer's `log_softmax`, which autocast widens on some devices."""
    if not torch.is_autocast_enabled(logits.device.type):
        return logits.dtype
    return logits.new_empty(0).log_softmax(0).dtype
