"""Decides which calls an adapter computes. The rest go to the trainer's own code."""

import functools
import inspect
import math
import numbers
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._errors import ArgumentError
from rlhf_ext.integrations._binding import Binding, NotServedError
from rlhf_ext.integrations._counts import count

_P = ParamSpec("_P")
_R = TypeVar("_R")


class HalfServedError(NotServedError):
    """An op refused a call whose inputs had been changed in place. `finish` does the rest."""

    def __init__(self, reason: str, finish: Callable[[], Any]) -> None:
        super().__init__(reason)
        self.finish = finish


def or_host(
    original: Callable[..., Any], name: str
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Decorates an adapter's function to take the calls of `original`, the trainer's own.

    A call goes to `original` if it sets an argument that the function lacks, or if `require` or an
    op's own checks refuse it. So the function must change nothing before it has passed them all.
    Calls are counted under `name`. The result has `original`'s signature, and these attributes:

    - `binding`: the `Binding` of the two functions.
    - `counted_as`: `name`.
    - `refusal`: None, or the reason for which every call is left to the trainer.
    - `extra_results`: how many more results `original` returns, all of them None. It is negative
      for an older release, which lacks the last few.
    """

    def decorate(function: Any) -> Any:
        binding = Binding(original, function)

        def call(*args: Any, **kwargs: Any) -> Any:
            finish = None
            if not (reason := adapted.refusal):
                try:
                    result = function(**binding.arguments(args, kwargs))
                except (NotServedError, ArgumentError) as error:
                    # Without its figures, or each shape would be a reason of its own.
                    reason = re.sub(r"\[[\d, ]*\]", "[...]", str(error).partition(", got")[0])
                    finish = error.finish if isinstance(error, HalfServedError) else None
                else:
                    count(name)
                    return _resized(result, adapted.extra_results)
            count(name, reason)
            # Outside the handler, an error of the trainer's is shown alone.
            return finish() if finish else original(*args, **kwargs)

        adapted: Any = functools.wraps(function)(call)
        adapted.__signature__ = inspect.signature(original)
        adapted.binding, adapted.counted_as = binding, name
        adapted.refusal, adapted.extra_results = binding.obstacle, 0
        return adapted

    return decorate


def _resized(results: Any, extra: int) -> Any:
    if extra > 0:
        return (*results, *[None] * extra)
    return results[:extra] if extra else results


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
