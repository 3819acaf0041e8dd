"""A run's folder: its files' names, and its metrics file."""

import json
import os
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlhf_ext._data import read_text, write_text
from rlhf_ext._errors import UserValueError

CONFIG, METRICS, CHECKPOINT, MODEL = (
    "config.toml",
    "metrics.jsonl",
    "checkpoint.safetensors",
    "model",
)
BEFORE, AFTER, SUMMARY = "samples-before.json", "samples-after.json", "summary.json"


def check_unused(out: Path, names: Iterable[str] = (), advice: str = "") -> None:
    """Raises if `out` already holds any of a run's usual files, or one of `names`."""
    for name in (CONFIG, METRICS, CHECKPOINT, MODEL, BEFORE, AFTER, SUMMARY, *names):
        if (path := out / name).is_file() or any(path.glob("*")):
            raise UserValueError(
                f"{out} already holds a run ({name}): choose another --out{advice}"
            )


def check_room(out: Path, needed: int) -> None:
    """Raises unless the disk of `out` has `needed` bytes free."""
    disk = shutil.disk_usage(out)
    if disk.total and disk.free < needed:  # Some network file systems report no sizes.
        raise UserValueError(
            f"the run needs {needed / 1e9:.2f} GB in {out}, which has {disk.free / 1e9:.2f} GB free"
        )


def read_metrics(out: Path) -> list[dict[str, Any]]:
    """Reads each step's metrics, if any, ignoring a last line that a crash left unfinished."""
    path, rows = out / METRICS, []
    *lines, last = (read_text(path) if path.exists() else "").split("\n")
    for number, line in enumerate([*lines, last], 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            if number <= len(lines):
                raise UserValueError(f"{path}, line {number}: not valid JSON") from error
        if rows and not (isinstance(rows[-1], dict) and isinstance(rows[-1].get("step"), int)):
            raise UserValueError(f"{path}, line {number}: expected a step's metrics")
    return rows


def keep_metrics(out: Path, steps: int) -> None:
    """Keeps the metrics of the first `steps` steps only, as later steps will be taken again."""
    kept = [row for row in read_metrics(out) if row["step"] <= steps] if steps else []
    if len(kept) < steps:
        warnings.warn(f"{out / METRICS} has only {len(kept)} of the {steps} steps.", stacklevel=1)
    write_text(out / METRICS, "".join(json.dumps(row) + "\n" for row in kept))


def append_metrics(out: Path, metrics: dict[str, Any]) -> None:
    """Appends one step's metrics and syncs the file, so no checkpoint is ever ahead of it."""
    try:
        with (out / METRICS).open("a", encoding="utf-8") as file:
            print(json.dumps(metrics), file=file, flush=True)
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(f"could not write {out / METRICS}: {error}") from error
