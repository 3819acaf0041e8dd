"""Measures the peak memory that a block of code adds."""

import ctypes
import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@dataclasses.dataclass
class Peak:
    """The result of `peak_memory`, filled in when its block ends."""

    bytes: int | None = None  # None if the system cannot measure it.


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Peak]:
    """Measures how far memory rises above its level at the start of the block.

    On CPU that is the process's resident set as Linux counts it, so no allocation is missed.
    """
    peak = Peak()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - start
        return
    try:
        ctypes.CDLL(None).malloc_trim(0)  # Or freed memory would be reused unseen.
        Path("/proc/self/clear_refs").write_text("5")
        _resident("VmHWM")
    except (AttributeError, OSError, IndexError):
        yield peak
        return
    start = _resident("VmRSS")
    yield peak
    peak.bytes = max(_resident("VmHWM") - start, 0)
