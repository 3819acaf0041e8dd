"""Reads the rows of a table: a file, a folder of them, or a data set of `datasets`."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rlhf_ext._data import _arrow, _splits
from rlhf_ext._data._csv import csv_rows
from rlhf_ext._data._reading import check_size, read_text
from rlhf_ext._data._rows import Row, column_name, named_row
from rlhf_ext._errors import UserValueError

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_NOT_DATA = re.compile(r"(^|/)(\.|dataset_infos?\.json)")
_LISTS = {"tools", "functions", "turns"}  # In these, a list is one cell.
_GAP = re.compile(r"[\s,\ufeff]*")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    """Whether `path` names a table's file, a folder, or a data set and its split."""
    return _suffix(path) in _SUFFIXES or path.is_dir() or (":" in path.name and not path.exists())


def read_rows(path: Path, known: Sequence[str]) -> list[Row]:
    """Reads the rows that are not blank. A header has one of the `known` columns."""
    rows = _rows(path, known)
    return [row for row in rows if any(cell not in ("", None) for cell in row.cells.values())]


def _rows(path: Path, known: Sequence[str]) -> Iterable[Row]:
    if not is_table(path):
        read_text(path)  # It names a missing file, or a spreadsheet.
        raise UserValueError(f"{path} must end in one of {', '.join(_SUFFIXES)}")
    if path.is_dir() or _suffix(path) not in _SUFFIXES:
        return _data_set_rows(path, known)
    if _suffix(path) == ".parquet":
        return _arrow.parquet_rows(path, known)
    if _suffix(path) in (".csv", ".tsv"):
        return csv_rows(path, read_text(path), known, _suffix(path) == ".tsv")
    return _json_rows(path, read_text(path), known)


def _data_set_rows(path: Path, known: Sequence[str]) -> Iterator[Row]:
    name, split = (str(path), "") if path.exists() else _splits.name_and_split(str(path))
    if not (folder := Path(name)).is_dir() or _arrow.is_saved(folder):
        yield from _arrow.data_set_rows(name, split, known)
        return
    for part, within in _splits.split_parts(split):
        rows = [row for file in _files_of(folder, part) for row in _rows(file, known)]
        yield from rows[_splits.row_range(within, len(rows))]


def _files_of(folder: Path, split: str) -> list[Path]:
    """The tables in a folder, in order: all of them, or those with `split` in their names."""
    tables = (file for file in sorted(folder.rglob("*")) if _suffix(file) in _SUFFIXES)
    names = [str(file.relative_to(folder)) for file in tables]
    names = _splits.files_of_split(folder, [n for n in names if not _NOT_DATA.search(n)], split)
    if len(kinds := {re.sub(r"\d[\da-f]*|\.\w+", "", name): name for name in names}) > 1:
        warnings.warn(f"These are all read: {', '.join(kinds.values()):.400}.", stacklevel=1)
    check_size(folder, sum((folder / name).stat().st_size for name in names))
    return [folder / name for name in names]


def _json_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yields the place and the value of each JSON value in `text`."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (at := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", line)
            raise UserValueError(f"{path}, line {line}: not valid JSON: {error}") from None
        yield f"{path}, line {line}", value


def _json_rows(path: Path, text: str, known: Sequence[str]) -> Iterator[Row]:
    found, common = list(_json_values(path, text)), dict[str, Any]()
    items = found[0][1] if len(found) == 1 else None
    if isinstance(items, dict):
        items, common = _unwrapped(items, known, _suffix(path) == ".json")
    if isinstance(items, list):
        found = [(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]
    for place, value in found:
        cells = value if isinstance(value, dict) else {"": value}
        yield named_row(place, (common | cells).items(), known)


def _unwrapped(whole: dict[str, Any], known: Sequence[str], may_wrap: bool) -> tuple[Any, Any]:
    """The rows in a file's only object, or None if it is itself one, and the cells of them all."""

    def is_column(cells: Any) -> bool:  # A list of messages is one cell.
        objects = isinstance(cells, list) and any(isinstance(cell, dict) for cell in cells)
        return isinstance(cells, dict | list) and not objects

    def are_rows(cells: list[Any]) -> bool:
        return all(isinstance(x, dict) and not {"content", "from"} & set(x) for x in cells)

    lists = [n for n, value in whole.items() if isinstance(value, list) and n not in _LISTS]
    named = [value for name, value in whole.items() if column_name(name) in {*known} - _LISTS]
    if may_wrap and len(lists) == 1 and (not named or are_rows(whole[lists[0]])):
        rows, theirs = whole.pop(lists[0]), {*known} - {"instruction"}  # {"data": [row, row]}
        return rows, {"the file's " * (column_name(n) in theirs) + n: x for n, x in whole.items()}
    if not (named and all(map(is_column, named))):
        return None, {}
    # {"prompt": [cell, cell]}, or as pandas writes it, {"prompt": {"0": cell, "1": cell}}
    keyed = isinstance(named[0], dict)
    columns = {
        name: cells if keyed else dict(enumerate(cells))
        for name, cells in whole.items()
        if isinstance(cells, type(named[0])) and (name not in _LISTS or is_column(cells))
    }
    keys = dict.fromkeys(key for cells in columns.values() for key in cells)
    return [{name: cells.get(key) for name, cells in columns.items()} for key in keys], whole
