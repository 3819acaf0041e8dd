"""The lock that keeps two runs out of one folder."""

import contextlib
from pathlib import Path
from typing import Any

from filelock import FileLock, SoftFileLock, Timeout

from rlhf_ext._errors import UserValueError

# Some network file systems have no locks. There the second file exists while a run is writing.
_LOCK, _MARK = ".lock", ".running"


def _taken(out: Path, seconds: float) -> Any:
    try:
        return FileLock(out / _LOCK, fallback_to_soft=False).acquire(seconds)
    except Timeout:
        raise
    except OSError:
        return SoftFileLock(out / _MARK).acquire(seconds)


def is_running(out: Path) -> bool:
    """Whether a run has locked the folder `out`."""
    try:
        with _taken(out, 0) if (out / _LOCK).exists() else contextlib.nullcontext():
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def locked(out: Path) -> contextlib.AbstractContextManager[Any]:
    """Locks the folder `out` against other runs, until the end of a `with` block."""
    if out.exists() and not out.is_dir():
        raise UserValueError(f"--out must be a folder, but {out} is a file")
    out.mkdir(parents=True, exist_ok=True)
    try:
        return _taken(out, 0.2)  # `is_running` holds the lock for an instant.
    except Timeout as error:
        advice = f". If none is, delete {out / _MARK}" * error.lock_file.endswith(_MARK)
        raise UserValueError(f"another run is writing to {out}{advice}") from None
