"""Formats benchmark results as a table for the terminal, and as JSON."""

import datetime
import json
import math
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rlhf_ext import __version__, _cpu
from rlhf_ext._bench.contenders import OURS
from rlhf_ext._bench.workloads import Workload

FORMAT = 1
Result = dict[str, Any]


def _read(path: str, pattern: str) -> str | None:
    try:
        found = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return found[1] if found else None


def machine(device: torch.device) -> dict[str, Any]:
    """Describes the hardware and the software versions, to store with results."""
    return {
        "date": datetime.date.today().isoformat(),
        "cpu": _read("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine(),
        "threads": torch.get_num_threads(),
        "instruction_set": _cpu.instruction_set(),
        "huge_pages": _read("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "versions": {
            "rlhf_ext": __version__,
            "torch": torch.__version__,
            "python": platform.python_version(),
        },
    }


def write(path: Path, described: dict[str, Any], results: list[Result]) -> None:
    """Writes results as JSON, one to a line, which keeps a diff of two files readable."""
    lines = ",\n".join(json.dumps(result) for result in results)
    head = f'"format": {FORMAT},\n"machine": {json.dumps(described)}'
    path.write_text(f'{{{head},\n"results": [\n{lines}\n]}}\n')


def workload_of(result: Result) -> Workload:
    """The workload that a stored result was measured on."""
    options = (result[key] for key in ("backward", "dtype", "mask_dtype", "holes", "lam"))
    return Workload(result["op"], tuple(result["shape"]), *options)


def figure(x: float, digits: int = 3) -> str:
    """Formats `x` to `digits` significant digits, never in scientific notation."""
    rounded = float(f"{x:.{digits}g}")
    decimals = digits - 1 - math.floor(math.log10(rounded)) if rounded else 0
    return f"{rounded:,.{max(decimals, 0)}f}"


def heading(on_gpu: bool) -> str:
    """The line of column names that goes above `table`."""
    names = ["call, us", "spread", "speed-up", *["device, us"] * on_gpu, "GB/s", "peak MB"]
    return _row("", names)


def table(result: Result, on_gpu: bool) -> Iterator[str]:
    """Yields the table's lines for one result: the workload, then a row for each contender."""
    yield str(workload_of(result))
    ours = result["contenders"][OURS]["call_us"][1]
    for name, measured in result["contenders"].items():
        low, median, high = measured["call_us"]
        device, peak = measured["device_us"], measured["peak_bytes"]
        cells = [figure(median), f"{(high - low) / median:.0%}"]
        cells.append("" if name == OURS else figure(median / ours, 2))
        cells += [figure(device[1]) if device else "host-bound"] * on_gpu
        cells.append(figure(result["bytes"] / (device[1] if device else median) / 1e3, 2))
        cells.append("-" if peak is None else f"{peak / 1e6:,.1f}")
        yield _row(name, cells)
    for name, problem in result["left_out"].items():
        yield f"  {name:<20}not timed: {problem}"


def _row(name: str, cells: list[str]) -> str:
    return f"  {name:<20}" + "".join(f"{cell:>11}" for cell in cells)
