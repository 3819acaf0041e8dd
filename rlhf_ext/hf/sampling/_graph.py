"""Runs a decoding step as one CUDA graph, once its replay has matched the eager step."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Step = Callable[[], object]
# Runs a step once, and returns a function that repeats its work, or None if there can be none.
Recorder = Callable[[Step, torch.device], Step | None]

FEWEST_STEPS = 16  # Recording and checking take about as long as four eager steps.


class Replayed:
    """A step that is recorded at its first call. Every call takes the step exactly once.

    The recording is checked at the third call, when anything that it has frozen is stale. Until
    then, and for good if it fails in any way, the eager step runs.

    Args:
        state: all that the step changes, but for what it would write again with the same values.
    """

    def __init__(self, step: Step, state: Sequence[Tensor], record: Recorder) -> None:
        self._eager, self._state, self._record = step, state, record
        self._replay: Step | None = None
        self._calls, self.is_replaying = 0, False

    @property
    def has_failed(self) -> bool:
        return self._calls > 0 and self._replay is None

    def __call__(self) -> None:
        self._calls += 1
        if self._calls == 1:
            self._replay = self._record(self._eager, self._state[0].device)
        elif self._calls == 3 and self._replay:
            self.is_replaying = self._matches(self._replay)
            self._replay = self._replay if self.is_replaying else None
        elif self.is_replaying and self._replay:
            self._replay()
        else:
            self._eager()

    def _matches(self, replay: Step) -> bool:
        """Takes the step both ways from the same state, and keeps the eager one's results."""
        before = [x.clone() for x in self._state]
        try:
            replay()
            replayed = [x.clone() for x in self._state]
        except RuntimeError:
            replayed = None
        for tensor, earlier in zip(self._state, before, strict=True):
            tensor.copy_(earlier)
        self._eager()
        return replayed is not None and all(map(_agree, replayed, self._state))


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.is_floating_point():  # cuBLAS may pick another algorithm on another stream.
        return torch.allclose(found, expected, rtol=1e-3, atol=1e-3)
    return torch.equal(found, expected)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, as cuBLAS and the allocator keep memory for each stream."""
    return torch.cuda.Stream(device)


def capture(step: Step, device: torch.device) -> Step | None:
    """The `Recorder` for CUDA graphs."""
    with torch.cuda.device(device):
        usual, side = torch.cuda.current_stream(), _side_stream(device)
        side.wait_stream(usual)
        try:
            with torch.cuda.stream(side):  # The step also warms up this stream's libraries.
                graph = None if _waits(step) else _captured(step)
        finally:
            usual.wait_stream(side)
    return graph.replay if graph else None


def _waits(step: Step) -> bool:
    """Takes the step, and says whether it waited for the device, which no graph can do."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _captured(step: Step) -> torch.cuda.CUDAGraph | None:
    def record(work: Step) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        return graph

    torch.cuda.empty_cache()  # A graph has a pool of its own, and a capture frees nothing.
    try:
        return record(step)
    except Exception:  # The eager step has just run, so the fault is the capture's.
        # Torch's random generator refuses to work until some capture has ended well.
        with contextlib.suppress(Exception):
            record(lambda: torch.zeros(1, device="cuda"))
        return None
