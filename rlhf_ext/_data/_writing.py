"""Writes files so that a crash leaves the old contents or the new."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a write that fails inside the block, as on a full disk, in one line with `path`."""
    try:
        yield
    except Exception as error:
        # safetensors, tokenizers and torch.save each have an exception of their own for it.
        if isinstance(error, OSError) or re.search("os error|inline_container", str(error)):
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(f"could not write {path}: {' '.join(str(cause).split())}") from error
        raise


@contextlib.contextmanager
def staging(path: Path, scratch: Path, move: Callable[[Path], None]) -> Iterator[Path]:
    """Yields a place in `scratch` to write to. Once that is on the disk, `move` makes it `path`."""
    # A folder of its own also catches the temporary files of whatever does the writing.
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with writing(path):
            scratch.mkdir(parents=True)
            new = scratch / "new"
            yield new
            for written in (*new.rglob("*"), new):
                if written.is_file():  # safetensors makes files readable by their owner alone.
                    with contextlib.suppress(OSError):  # Some file systems have no modes.
                        written.chmod(scratch.stat().st_mode & 0o666)
                _flush(written)
            move(new)
            _flush(scratch.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def replacing(path: Path) -> contextlib.AbstractContextManager[Path]:
    """Replaces `path` atomically: yields a temporary path to write a file or folder to.

    A folder keeps the files that the new one lacks. It cannot be swapped in one move: for an
    instant there is none.
    """

    def move(new: Path) -> None:
        if new.is_dir() and path.exists():
            shutil.copytree(path, new, True, copy_function=_copy_if_absent, dirs_exist_ok=True)
            path.rename(new.with_name("old"))
        new.replace(path)

    return staging(path, path.with_name(f".{path.name}.partial"), move)


def _copy_if_absent(source: str, target: str) -> None:
    if not os.path.exists(target):
        shutil.copy2(source, target)


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically."""
    with replacing(path) as new:
        new.write_text(text, encoding="utf-8")
