"""A run's folder: its files' names, its lock and its metrics file."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlhf_ext._data import read_text
from rlhf_ext._errors import UserValueError

CONFIG, METRICS, CHECKPOINT, MODEL = (
    "config.toml",
    "metrics.jsonl",
    "checkpoint.safetensors",
    "model",
)
BEFORE, AFTER, SUMMARY = "samples-before.json", "samples-after.json", "summary.json"


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Locks the folder `out` against other runs. The lock is freed however the process ends."""
    if out.exists() and not out.is_dir():
        raise UserValueError(f"--out must be a folder, but {out} is a file")
    out.mkdir(parents=True, exist_ok=True)
    with (out / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserValueError(f"another run is writing to {out}") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield


def check_unused(out: Path, names: Iterable[str] = (), advice: str = "") -> None:
    """Raises if `out` already holds any of a run's usual files, or one of `names`."""
    for name in (CONFIG, METRICS, CHECKPOINT, MODEL, BEFORE, AFTER, SUMMARY, *names):
        if (out / name).exists():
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
    """Reads each step's metrics, ignoring a last line that a crash left unfinished."""
    path, rows = out / METRICS, []
    *lines, last = read_text(path).split("\n")
    for number, line in enumerate([*lines, last], 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            if number <= len(lines):
                raise UserValueError(f"{path}, line {number}: not valid JSON") from error
        if rows and not (isinstance(rows[-1], dict) and "step" in rows[-1]):
            raise UserValueError(f"{path}, line {number}: expected a step's metrics")
    return rows


def keep_metrics(out: Path, steps: int) -> None:
    """Keeps the metrics of the first `steps` steps only, as later steps will be taken again."""
    with (out / METRICS).open("a+b") as file:
        file.seek(0)
        file.truncate(sum(len(line) for line in file.readlines()[:steps]))


def append_metrics(out: Path, metrics: dict[str, Any]) -> None:
    """Appends one step's metrics and syncs the file, so no checkpoint is ever ahead of it."""
    try:
        with (out / METRICS).open("a", encoding="utf-8") as file:
            print(json.dumps(metrics), file=file, flush=True)
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(f"could not write {out / METRICS}: {error}") from error
