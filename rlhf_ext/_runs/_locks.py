"""The lock that keeps two runs out of one folder."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlhf_ext._errors import UserValueError

_LOCK = ".lock"
# Some network file systems have no locks. There this file exists while a run is writing.
_MARK = ".running"


def _is_taken(file: Any, kind: int) -> bool:
    """Whether another process has the lock on `file`. If not, this one takes it."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def is_running(out: Path) -> bool:
    """Whether a run has locked the folder `out`."""
    with contextlib.suppress(OSError), (out / _LOCK).open() as file:
        return _is_taken(file, fcntl.LOCK_SH)
    return (out / _MARK).exists()


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Locks the folder `out` against other runs."""
    from filelock import SoftFileLock, Timeout

    if out.exists() and not out.is_dir():
        raise UserValueError(f"--out must be a folder, but {out} is a file")
    out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context((out / _LOCK).open("a"))
        deadline = time.monotonic() + 0.2  # `is_running` holds the lock for an instant.
        try:
            while _is_taken(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise UserValueError(f"another run is writing to {out}")
                time.sleep(0.01)
        except OSError:
            try:
                stack.enter_context(SoftFileLock(out / _MARK, timeout=0.2))
            except Timeout:
                raise UserValueError(
                    f"another run is writing to {out}. If none is, delete {out / _MARK}"
                ) from None
        yield
