"""Settings of the whole process that are changed while a model runs, and then changed back."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch


class _Switch:
    """A context manager for a process-wide setting. It holds while any thread is inside."""

    def __init__(self, setting: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._setting, self._stack = setting, contextlib.ExitStack()
        self._lock, self._inside = threading.Lock(), 0

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._inside:
                self._stack.enter_context(self._setting())
            self._inside += 1
        try:
            yield
        finally:
            with self._lock:
                self._inside -= 1
                if not self._inside:
                    self._stack.close()


@_Switch
@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turns off cuDNN's attention, which torch prefers for 16-bit inputs on an H100.

    Under a mask its backward can give NaN at lengths of 64 modulo 128 (pytorch/pytorch#196678),
    and it builds a graph for every new shape.
    """
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)


@_Switch
def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Makes compiled functions run their Python code."""
    return torch.compiler.set_stance("force_eager")
