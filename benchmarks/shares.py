"""Times functions where a training step calls them, backward included."""

import collections
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.recording import DEVICE


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **options: Any) -> Any:
            trained = [
                torch.is_tensor(x) and x.requires_grad and torch.is_grad_enabled() for x in args
            ]
            # Aliases mark where backward leaves the function: autograd runs later nodes first.
            aliases = [x.view_as(x) if flag else x for x, flag in zip(args, trained, strict=True)]
            start = now()
            result = function(*aliases, **options)
            self.seconds[name] += now() - start
            if any(trained):
                output = result[0] if isinstance(result, tuple) else result
                self._time_backward(
                    name, output, aliases[len(trained) - 1 - trained[::-1].index(True)]
                )
            return result

        return wrapper

    def _time_backward(self, name: str, output: Tensor, last_alias: Tensor) -> None:
        def add(sign: int) -> None:
            self.seconds[name] += sign * now()

        output.register_hook(lambda _: add(-1))
        last_alias.register_hook(lambda _: add(1))
