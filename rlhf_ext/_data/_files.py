"""Reading text files, and writing so that a crash leaves the old contents or the new."""

import contextlib
import gzip
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

from rlhf_ext._errors import UserValueError


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Replaces `path` atomically: yields a temporary path to write a file or folder to.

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
    """Writes a UTF-8 file atomically."""
    with replacing(path) as new:
        new.write_text(text, encoding="utf-8")


def check_version(path: object, found: object, newest: int) -> None:
    """Raises unless the format version `found` in a file is one that this release reads."""
    if found not in range(1, newest + 1):
        raise UserValueError(
            f"{path} has format version {found}, and this release of rlhf_ext reads "
            f"{'up to ' * (newest > 1)}version {newest}"
        )


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, gzipped or not, and turns every line ending into \\n."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserValueError(f"{path} is not UTF-8 text (line {line}): save it as UTF-8") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserValueError(f"{path} is not a whole gzip file: {error}") from error
    if "\0" in text:
        raise UserValueError(
            f"{path} holds NUL bytes, as UTF-16 or binary data does: save it as UTF-8"
        )
    return re.sub(r"\r\n?", "\n", text)
