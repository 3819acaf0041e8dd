"""Writing so that a crash or a full disk leaves the old contents or the new, never a mixture."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a place to write a file or folder, which then becomes `path`.

    A folder cannot be swapped in one move: for an instant there is none.
    """
    # A folder of its own also catches the temporary files of whatever does the writing.
    scratch = path.with_name(f".{path.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        new = scratch / "new"
        yield new
        for written in (*new.rglob("*"), new):
            _flush(written)
        if new.is_dir() and path.exists():
            path.rename(scratch / "old")
        new.replace(path)
        _flush(path.parent)
    except Exception as error:
        # safetensors and tokenizers report a full disk with exceptions of their own.
        if isinstance(error, OSError) or "os error" in str(error):
            raise OSError(f"could not write {path}: {error}") from error
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as new:
        new.write_text(text, encoding="utf-8")


def check_version(path: object, found: object, known: int) -> None:
    if found != known:
        raise ValueError(
            f"{path} has format version {found}, and this release of rlhf_ext reads version {known}"
        )
