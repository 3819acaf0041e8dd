"""Decides which calls an adapter computes. The rest go to the trainer's own code."""

import functools
import math
import numbers
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._errors import ArgumentError
from rlhf_ext.integrations._counts import count

_P = ParamSpec("_P")
_R = TypeVar("_R")


class NotServedError(ValueError):
    """The ops cannot give the trainer's own result for this call."""


def name_of(function: Callable[..., Any]) -> str:
    """What messages and counts call a trainer's function, such as "verl.kl_penalty"."""
    return f"{function.__module__.partition('.')[0]}.{function.__qualname__}"


def or_host(
    original: Callable[..., Any] | None, name: str | None = None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Decorates an adapter's function to fall back to `original`, the trainer's own.

    It falls back if `require`, or an op's own checks, refuse the arguments, so the function must
    change nothing before it has passed them all. `original` is None for a version of the trainer
    that lacks the function. Setting the result's `refusal` to a reason leaves it every call.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        if original is None:
            return function
        counted = name or name_of(original)

        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if not (reason := call.refusal):  # type: ignore[attr-defined]
                try:
                    result = function(*args, **kwargs)
                except (NotServedError, ArgumentError) as error:
                    # Without its figures, or each shape would be a reason of its own.
                    reason = re.sub(r"\[[\d, ]*\]", "[...]", str(error).partition(", got")[0])
                else:
                    count(counted)
                    return result
            count(counted, reason)
            # Outside the handler, an error of the trainer's is shown alone.
            return original(*args, **kwargs)

        call.refusal = None  # type: ignore[attr-defined]
        return call

    return decorate


def require(condition: object, otherwise: str) -> None:
    """Leaves the call to the trainer unless `condition` holds. `otherwise` tells the user why."""
    if not condition:
        raise NotServedError(otherwise)


def require_number(value: Any) -> float:
    """Requires a single number, and returns it as a float."""
    single = isinstance(value, numbers.Real) or math.prod(getattr(value, "shape", [0])) == 1
    require(single, "a discount is not a single number")
    return float(value)


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    return _backend.obstacle(device)


def require_ordinary(first: Tensor, *others: Tensor | None) -> None:
    """Requires tensors that are neither nested nor of a subclass, on a device with kernels."""
    given = [x for x in (first, *others) if x is not None]
    ordinary = all(type(x) in (Tensor, torch.nn.Parameter) and not x.is_nested for x in given)
    require(ordinary, "an input is not an ordinary tensor")
    if not first.is_cpu and (obstacle := _obstacle(first.device)):
        raise NotServedError(obstacle)


def require_lasting(*weights: Tensor) -> None:
    """Requires weights that are still whole when backward runs."""
    zero3 = any(hasattr(weight, "ds_id") for weight in weights)
    require(not zero3, "DeepSpeed's ZeRO-3 will take the weight away")


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def require_plain(first: Tensor, *others: Tensor | None) -> None:
    """Requires ordinary tensors, of which only `first` may want a gradient."""
    require_ordinary(first, *others)
    require(not wants_gradient(*others), "an input that is not trained wants a gradient")


def require_tokens(logits: Tensor, tokens: Tensor, mask: Tensor | None = None) -> None:
    """Requires plain logits and one id a position. Trainers differ on what more ids mean."""
    require_plain(logits, tokens, mask)
    require(tokens.dim() == logits.dim() - 1, "there is not one id a position")


def require_wide(*tensors: Tensor) -> torch.dtype:
    """Requires that these promote to float32 or float64, and returns that dtype.

    In 16 bits, only the trainer's own code rounds as it does.
    """
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    require(dtype in (torch.float32, torch.float64), "it would compute in less than 32 bits")
    return dtype


def require_flags(mask: Tensor | None) -> None:
    """Requires a floating-point mask to hold only 0 and 1.

    Trainers multiply by the mask, so to them a fraction in it is a weight.
    """
    if mask is not None and mask.is_floating_point():
        require(torch.equal(mask, mask * mask), "the mask holds fractions")


def softmax_dtype(logits: Tensor) -> torch.dtype:
    """The dtype of the trainer's `log_softmax`, which autocast widens on some devices."""
    if not torch.is_autocast_enabled(logits.device.type):
        return logits.dtype
    return logits.new_empty(0).log_softmax(0).dtype
