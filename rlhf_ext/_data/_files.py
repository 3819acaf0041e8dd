"""Reading text files, and writing so that a crash leaves the old contents or the new."""

import contextlib
import gzip
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlhf_ext._errors import UserValueError

# Text packs 3 to 10 times, and a table whose rows share a long prompt up to 100.
_MOST_PACKING, _ANY_PACKING_UP_TO = 250, 128 << 20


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


def check_version(path: object, found: object, newest: int) -> None:
    """Raises unless the format version `found` in a file is one that this release reads."""
    if found not in range(1, newest + 1):
        raise UserValueError(
            f"{path} has format version {found}, and this release of rlhf_ext reads "
            f"{'up to ' * (newest > 1)}version {newest}"
        )


def _unpacked(path: Path) -> bytearray:
    data = bytearray()
    with path.open("rb") as packed, gzip.open(packed) as file:
        while chunk := file.read(1 << 24):
            data += chunk
            if len(data) > max(_MOST_PACKING * packed.tell(), _ANY_PACKING_UP_TO):
                raise UserValueError(
                    f"{path} unpacks to over {_MOST_PACKING} times its size: if that is right, "
                    "unpack it first"
                )
    return data


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    text = read_text(path)
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise UserValueError(f"{path} does not hold a JSON object")
    return found


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, gzipped or not, and turns every line ending into \\n."""
    try:
        data = _unpacked(path) if path.suffix.lower() == ".gz" else path.read_bytes()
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
