"""Checksums of a folder's files, by which a resumed run notices damage."""

import json
import zlib
from pathlib import Path

from rlhf_ext._data import read_json, write_text
from rlhf_ext._errors import UserValueError

_FILE = ".checksums.json"


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            total = zlib.crc32(chunk, total)
    return total


def seal(folder: Path) -> None:
    """Records the checksum of each file under `folder`."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _FILE)
    sums = {str(path.relative_to(folder)): _checksum(path) for path in files}
    write_text(folder / _FILE, json.dumps(sums) + "\n")


def check_seal(folder: Path) -> None:
    """Raises if a file has changed since `seal`. A folder that was never sealed passes."""
    for name, expected in (read_json(folder / _FILE) if (folder / _FILE).exists() else {}).items():
        if not (path := folder / name).is_file() or _checksum(path) != expected:
            raise UserValueError(
                f"{path} is damaged or missing: restore it, or delete {folder} to make it again"
            )
