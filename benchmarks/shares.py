"""Times functions where a training step calls them, backward included."""

import collections
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.recording import DEVICE


def now() -> float:
    """Waits for the GPU, if there is one, and returns the time in seconds."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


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
