"""Reads files as people keep them: text, JSON, JSONL, CSV and TSV, gzipped or not."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_JSON, _DELIMITED = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_WITHIN = 20


@dataclass(frozen=True)
class Row:
    """Column names are in lower case. A bare JSON value is in the column ""."""

    place: str
    cells: dict[str, Any]

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.place}: {problem}")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return _suffix(path) in _JSON + _DELIMITED


def is_delimited(path: Path) -> bool:
    return _suffix(path) in _DELIMITED


def column_name(name: str) -> str:
    return name.strip().casefold()


def read_text(path: Path) -> str:
    """With every line ending as \\n."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not UTF-8 text (line {line}): save it as UTF-8") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, as UTF-16 or binary data does: save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def read_rows(path: Path, known: Collection[str]) -> list[Row]:
    """A header, or a JSON object that is a row, has one of the `known` columns."""
    if not is_table(path):
        raise ValueError(f"{path} must end in .json, .jsonl, .csv or .tsv, with or without .gz")
    reader = _delimited_rows if is_delimited(path) else _json_rows
    return list(reader(path, read_text(path), known))


def _named(place: str, names: list[str], values: list[Any], known: Collection[str]) -> Row:
    names = [column_name(name) for name in names]
    row = Row(place, dict(zip(names, values, strict=False)))
    for name in known:
        if name and names.count(name) > 1:
            raise row.error(f"two columns are named {name}")
    return row


def _delimited_rows(path: Path, text: str, known: Collection[str]) -> Iterator[Row]:
    if not text.strip():
        return
    lines = io.StringIO(text).readlines()
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    start, delimiter = _header(path, lines, known)
    try:
        records = _records(path, lines, start, delimiter, csv.QUOTE_MINIMAL)
    except ValueError:
        if delimiter != "\t" and _suffix(path) != ".tsv":
            raise
        # TSV is as often written with no quoting, and a quote is then part of the text.
        records = _records(path, lines, start, delimiter, csv.QUOTE_NONE)
    (place, header), *body = records
    _named(place, header, header, known)
    for place, cells in body:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{place}: {len(cells)} cells under a header of {len(header)}: put text that holds "
                f"{delimiter!r} in double quotes"
            )
        if cells != header and any(cell.strip() for cell in cells):
            yield _named(place, header, cells + [""] * (len(header) - len(cells)), ())


def _header(path: Path, lines: list[str], known: Collection[str]) -> tuple[int, str]:
    """The index of the first line that names a known column, and its delimiter."""
    filled = ((index, line) for index, line in enumerate(lines) if line.strip())
    first = list(itertools.islice(filled, _HEADER_WITHIN))
    found = []
    for index, line in first:
        splits = {
            d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in _DELIMITERS
        }
        fitting = [d for d, cells in splits.items() if set(map(column_name, cells)) & set(known)]
        if fitting:
            best = max(fitting, key=lambda d: len(splits[d]))
            names = [cell for cell in splits[best] if cell.strip()]
            found.append((index, best if len(splits[best]) > 1 else _NO_DELIMITER, len(names)))
    if not found:
        raise ValueError(
            f"{path}, line {first[0][0] + 1}: expected a header with one of the columns "
            f"{', '.join(filter(None, known))}, got {first[0][1].strip()!r:.80}"
        )
    # A title such as "Prompts" looks like a header of one column, but the real one follows it.
    is_title = (
        len(found) > 1
        and found[0][2] == 1
        and not any(
            line.strip(_DELIMITERS + ' "\n') for line in lines[found[0][0] + 1 : found[1][0]]
        )
    )
    return found[is_title][:2]


def _records(
    path: Path, lines: list[str], start: int, delimiter: str, quoting: Any
) -> list[tuple[str, list[str]]]:
    # `a, "b, c"` is two cells, but a space that starts a cell may be a response's first.
    spaced = f"{delimiter} " in lines[start] and delimiter != "\t"
    reader = csv.reader(
        lines[start:], delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced
    )
    records: list[tuple[str, list[str]]] = []
    while True:
        place = f"{path}, line {start + reader.line_num + 1}"
        try:
            records.append((place, next(reader)))
        except StopIteration:
            return records
        except csv.Error as error:
            raise ValueError(
                f'{place}: a quote is not closed, or text follows it: write a quote in text as ""'
                ", and put the whole cell in quotes"
            ) from error


class _Json:
    """Walks through JSON text, so that every row knows its line."""

    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text
        self._counted, self._line = 0, 1

    def place(self, at: int) -> str:
        if at < self._counted:
            self._counted, self._line = 0, 1
        self._line += self._text.count("\n", self._counted, at)
        self._counted = at
        return f"{self._path}, line {self._line}"

    def _skip(self, at: int, marks: str) -> int:
        while at < len(self._text) and (self._text[at].isspace() or self._text[at] in marks):
            at += 1
        return at

    def values(self, at: int = 0, inside: bool = False) -> Iterator[tuple[int, Any]]:
        """From `at` to the end of the text, or of the array or object that opens there."""
        decoder, marks = json.JSONDecoder(), ",:" if inside else ",\ufeff"
        at = self._skip(at + inside, marks)
        while at < len(self._text) and not (inside and self._text[at] in "]}"):
            try:
                value, end = decoder.raw_decode(self._text, at)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"{self.place(error.pos)}: not valid JSON: {error.msg} at column {error.colno}"
                ) from error
            yield at, value
            at = self._skip(end, marks)


def _json_rows(path: Path, text: str, known: Collection[str]) -> Iterator[Row]:
    source = _Json(path, text)
    found = list(source.values())
    if len(found) == 1 and isinstance(whole := found[0][1], dict):
        inner = list(source.values(found[0][0], inside=True))[1::2]
        lists = [(at, value) for at, value in inner if isinstance(value, list)]
        named = [value for name, value in whole.items() if column_name(name) in known]
        if not named and len(lists) == 1:  # {"data": [row, row]}
            found = lists
        elif named and all(map(_is_column, named)):  # {"prompt": [cell, cell]}
            yield from _transposed(path, whole, known)
            return
    in_array = len(found) == 1 and isinstance(found[0][1], list)
    for index, (at, value) in enumerate(source.values(found[0][0], True) if in_array else found, 1):
        # An array is often all on one line.
        place = source.place(at) + (f" (item {index})" if in_array else "")
        cells = value if isinstance(value, dict) else {"": value}
        yield _named(place, list(cells), list(cells.values()), known)


def _is_column(value: Any) -> bool:
    """As `datasets` and pandas write one. A list of token ids, or of messages, is a cell."""
    cells = list(value.values()) if isinstance(value, dict) else value
    return isinstance(cells, list) and any(isinstance(cell, str) for cell in cells)


def _transposed(path: Path, whole: dict[str, Any], known: Collection[str]) -> Iterator[Row]:
    columns = {
        name: cells if isinstance(cells, dict) else dict(enumerate(cells))
        for name, cells in whole.items()
        if isinstance(cells, dict | list)
    }
    keys = dict.fromkeys(key for cells in columns.values() for key in cells)
    for index, key in enumerate(keys, 1):
        values = [cells.get(key) for cells in columns.values()]
        yield _named(f"{path}, item {index}", list(columns), values, known)
