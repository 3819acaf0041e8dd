"""Times one call: its wall-clock time, and on a GPU also the device's time alone."""

import math
import time
from collections.abc import Callable

import torch

_BURST_SECONDS = 0.002  # Short calls are timed in bursts of about this long.
_WARM_BELOW = 0.1


class Clock:
    """Times calls on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._flush = None
        if device.type == "cuda":
            cache = torch.cuda.get_device_properties(device).L2_cache_size
            self._flush = torch.zeros(max(cache, 1 << 24), device=device)  # Four times the cache.
            self._flush.sum()
            self._flush_seconds = self.once(self._flush.sum)

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def once(self, call: Callable[[], object], repeats: int = 1) -> float:
        """Makes `repeats` calls, waits for the device, and returns the seconds per call."""
        self._wait()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        self._wait()
        return (time.perf_counter() - start) / repeats

    def whole_call(self, call: Callable[[], object], expected: float) -> float:
        """Measures the seconds per call when calls follow one another, as in a training loop.

        `expected` is a rough estimate of the result.
        """
        if expected < _WARM_BELOW:
            call()  # A warm-up, as another contender has just used the caches and the heap.
        return self.once(call, math.ceil(_BURST_SECONDS / expected))

    def on_device(self, call: Callable[[], object], expected: float) -> float | None:
        """Measures one call's seconds on the GPU, between two CUDA events, with a cold cache.

        Returns None on CPU, and for a call that keeps the device waiting for the host.
        """
        if self._flush is None:
            return None
        with torch.cuda.device(self._device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # The flushes also keep the device busy until the host has queued the whole call.
            for _ in range(min(4 + math.ceil(2 * expected / self._flush_seconds), 200)):
                self._flush.sum()
            start.record()
            call()
            end.record()
            waited_for_host = start.query()
            end.synchronize()
        return None if waited_for_host else start.elapsed_time(end) / 1e3
