"""Times functions where a training step calls them, backward included."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.recording import DEVICE

Meter = Callable[[], float]


def now() -> float:
    """Waits for the GPU, if there is one, and returns the time in seconds."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def parts_measured(trainer: Any, meter: Meter = now) -> Iterator[dict[str, float]]:
    """Adds up by how much `meter` rises in each part of the trainer's steps inside the block."""
    models, spent = trainer._models, collections.defaultdict[str, float](int)
    parts = [
        (trainer._sampler.replies, "generator", "sampling"),
        (type(trainer._rewards), "__call__", "the reward model"),
        (models, "reference_logprobs", "the reference's log-probs"),
        (models.policy, "forward", "forward"),
        (Tensor, "backward", "backward"),
        (models.adam, "step", "Adam and the gradient's norm"),
    ]
    if ridge := getattr(models.estimator, "ridge", None):
        parts += [(ridge, name, "the critic's fit") for name in ("observe", "fit")]
    with measuring(parts, spent, meter):
        yield spent


@contextlib.contextmanager
def measuring(
    parts: list[tuple[Any, str, str]], spent: dict[str, float], meter: Meter = now
) -> Iterator[None]:
    """For each (owner, method, part), adds the rise of `meter` in that method to `spent[part]`."""

    def measured(function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            start, result = meter(), function(*arguments, **options)
            spent[part] += meter() - start
            return result

        return wrapper

    with contextlib.ExitStack() as stack:
        for owner, name, part in parts:
            stack.enter_context(
                mock.patch.object(owner, name, measured(getattr(owner, name), part))
            )
        yield


class Stopwatch:
    """Adds up the seconds spent in wrapped functions, by name."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `function` so that its forward and backward time are added under `name`."""

        def wrapper(first: Tensor, *rest: Any, **options: Any) -> Any:
            trained = first.requires_grad and torch.is_grad_enabled()
            # Autograd runs later nodes first, so it reaches this alias as it leaves the function.
            alias = first.view_as(first) if trained else first
            start = now()
            result = function(alias, *rest, **options)
            self.seconds[name] += now() - start
            if trained:
                output = result[0] if isinstance(result, tuple) else result
                output.register_hook(lambda _: self._add(name, -now()))
                alias.register_hook(lambda _: self._add(name, now()))
            return result

        return wrapper

    def _add(self, name: str, seconds: float) -> None:
        self.seconds[name] += seconds
