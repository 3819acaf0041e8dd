"""Reads text files, and checks a stored format's version."""

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import Any

from rlhf_ext._errors import UserValueError

# Text packs 3 to 10 times, and a table whose rows share a long prompt up to 100.
_MOST_PACKING, _ANY_PACKING_UP_TO = 250, 128 << 20
_MOST_BYTES = 4 << 30  # All is read into memory, where it takes a few times as much.


def check_version(path: object, found: object, newest: int) -> None:
    """Raises unless the format version `found` in a file is one that this release reads."""
    if found not in range(1, newest + 1):
        raise UserValueError(
            f"{path} has format version {found!r}, and this release of rlhf_ext reads "
            f"{'up to ' * (newest > 1)}version {newest}"
        )


def check_size(path: object, size: int, packed: int | None = None) -> None:
    """Refuses data of `size` bytes, unpacked from `packed`, that is past the limits."""
    if packed is not None and size > max(_MOST_PACKING * packed, _ANY_PACKING_UP_TO):
        raise UserValueError(
            f"{path} unpacks to over {_MOST_PACKING} times its size: if that is right, unpack it "
            "to plain text or JSON first"
        )
    if size > _MOST_BYTES:
        raise UserValueError(f"{path} holds over {_MOST_BYTES >> 30} GB: use a part of it")


def _unpacked(path: Path) -> bytes:
    with path.open("rb") as packed, gzip.open(packed) as file:
        while file.read(1 << 24):  # Nothing is kept until the size is known.
            check_size(path, file.tell(), packed.tell())
    return gzip.decompress(path.read_bytes())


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
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UserValueError(f"{path} is a spreadsheet: save it as CSV, in UTF-8")
    check_size(path, path.stat().st_size)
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
