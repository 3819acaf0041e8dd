"""Reads the rows of a table: JSON, JSON Lines, CSV, TSV or Parquet."""

import csv
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_ext._data._reading import read_text
from rlhf_ext._errors import UserValueError

_JSON, _DELIMITED = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_PARQUET = ".parquet"
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_WITHIN = 20


@dataclass(frozen=True)
class Row:
    """One row of a table, with its place in the file for error messages.

    Column names are in lower case. A bare JSON value is in the column "".
    """

    place: str
    cells: dict[str, Any]
    names: dict[str, str]  # Each column's name as it was written.
    is_text: bool = False  # Whether every cell is text, as in CSV and TSV.

    def checked_text(self, name: str, cell: Any) -> str:
        """Checks that `cell` is a string of valid Unicode, and returns it."""
        if not isinstance(cell, str):
            raise self.error(f"{name} must be text, got {cell!r:.60}")
        if re.search("[\ud800-\udfff]", cell):
            raise self.error(f"{name} holds half of a Unicode character")
        return cell

    def error(self, problem: str) -> UserValueError:
        """Makes an error that names this row's place in the file."""
        return UserValueError(f"{self.place}: {problem}")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    """Whether the file's name is that of JSON, JSONL, CSV, TSV or Parquet."""
    return _suffix(path) in (*_JSON, *_DELIMITED, _PARQUET)


def is_delimited(path: Path) -> bool:
    return _suffix(path) in _DELIMITED


def column_name(name: str) -> str:
    """Normalises a column's name: stripped, and in lower case."""
    return name.strip().casefold()


def read_rows(path: Path, known: Sequence[str]) -> list[Row]:
    """Reads the rows of a table, without the blank ones.

    A header, or a JSON object that is a row, is recognised by having one of the `known` columns.
    The first of those is the most likely.
    """
    if not is_table(path):
        raise UserValueError(f"{path} must end in .json, .jsonl, .csv, .tsv or .parquet")
    reader = _delimited_rows if is_delimited(path) else _json_rows
    is_parquet = _suffix(path) == _PARQUET
    rows = _parquet_rows(path, known) if is_parquet else reader(path, read_text(path), known)
    filled = (row for row in rows if any(cell not in ("", None) for cell in row.cells.values()))
    return [dataclasses.replace(row, is_text=is_delimited(path)) for row in filled]


def named_row(place: str, names: list[str], values: list[Any], known: Sequence[str]) -> Row:
    """Makes a row, and refuses one that has a `known` column twice."""
    written = {column_name(str(name)): str(name).strip() for name in names}
    names = [column_name(str(name)) for name in names]
    row = Row(place, dict(zip(names, values, strict=False)), written)
    for name in known:
        if names.count(name) > 1:
            raise row.error(f"two columns are named {name}")
    return row


def _parquet_rows(path: Path, known: Sequence[str]) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except FileNotFoundError:
        raise UserValueError(f"there is no file {path}") from None
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserValueError(f"{path} is not a whole Parquet file: {error}") from error
    for number, cells in enumerate(rows, 1):
        yield named_row(f"{path}, row {number}", list(cells), list(cells.values()), known)


def _delimited_rows(path: Path, text: str, known: Sequence[str]) -> Iterator[Row]:
    if not text.strip():
        return
    lines = io.StringIO(text).readlines()
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if lines[0].startswith("```"):  # Its closing line would be read as a row.
        raise UserValueError(f"{path} is inside a Markdown code fence: delete the lines with ```")
    start, delimiter, _ = _header(path, lines, known)
    try:
        records = _records(path, lines, start, delimiter, csv.QUOTE_MINIMAL)
    except ValueError:
        if delimiter != "\t" and _suffix(path) != ".tsv":
            raise
        # TSV is as often written with no quoting, and a quote is then part of the text.
        records = _records(path, lines, start, delimiter, csv.QUOTE_NONE)
    (place, header), *body = records
    tabs = {line.count("\t") for line in lines[start:] if line.strip()}
    if delimiter == "\t" and len(tabs) == 1:
        for at, cells in body:
            if any("\n" in cell for cell in cells):
                raise UserValueError(
                    f"{at}: a quote runs on over lines that look like rows of their own"
                )
    named_row(place, header, header, known)  # Refuses a name that comes twice.
    for place, cells in body:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserValueError(
                f"{place}: {len(cells)} cells under a header of {len(header)}: put text that holds "
                f"{delimiter!r} in double quotes"
            )
        if cells != header and any(cell.strip() for cell in cells):
            yield named_row(place, header, cells + [""] * (len(header) - len(cells)), ())


def _cells(line: str, delimiter: str) -> list[str]:
    return list(
        map(column_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    )


class _Header(NamedTuple):
    """A header line of a CSV or TSV file: its index, delimiter and column names."""

    at: int
    delimiter: str
    names: list[str]  # Without the blank ones.


def _are_names(cells: list[str]) -> bool:
    return len(cells) > 1 and all(re.fullmatch(r"[^\W\d][\w -]{0,30}", cell) for cell in cells)


def _header(path: Path, lines: list[str], known: Sequence[str]) -> _Header:
    """Finds the header and its delimiter.

    The header names a known column, but a title may do so too, and so may a row of data.
    """
    filled = (at for at, line in enumerate(lines) if line.strip(_DELIMITERS + ' "\n'))
    first, found = list(itertools.islice(filled, _HEADER_WITHIN)), []
    for at in first:
        splits = [
            (cells, d) for d in _DELIMITERS if set(cells := _cells(lines[at], d)) & set(known)
        ]
        if splits:
            cells, delimiter = max(splits, key=lambda split: len(split[0]))
            found.append(
                _Header(at, delimiter if cells[1:] else _NO_DELIMITER, list(filter(None, cells)))
            )

    def missing(at: int) -> UserValueError:
        return UserValueError(
            f"{path}, line {at + 1}: expected a header with one of the columns {', '.join(known)}, "
            f"got {lines[at].strip()!r:.80}"
        )

    if not found:
        raise missing(first[0] if first else 0)
    header = found[0]
    if not (header.names[1:] and (known[0] in header.names or _are_names(header.names))):
        surer = (h for h in found[1:] if known[0] in h.names and _are_names(h.names))
        follows = (h for h in found[1:2] if first.index(h.at) == first.index(header.at) + 1)
        header = next(itertools.chain(surer, follows), header)
    for at in first[: first.index(header.at)]:
        cells = list(filter(None, _cells(lines[at], header.delimiter)))
        if len(cells) == len(header.names) and _are_names(cells) and lines[at + 1].strip():
            raise missing(at)  # That line is the real header, and the one found is data.
    return header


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
            raise UserValueError(
                f'{place}: a quote is not closed, or text follows it: write a quote in text as ""'
                ", and put the whole cell in quotes"
            ) from error


class _Json:
    """Parses JSON text value by value, so that errors can name a row's line."""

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
        """Yields (offset, value) for each value from `at` to the end of the text.

        With `inside`, it yields those in the array or object that opens at `at`.
        """
        decoder, marks = json.JSONDecoder(), ",:" if inside else ",\ufeff"
        at = self._skip(at + inside, marks)
        while at < len(self._text) and not (inside and self._text[at] in "]}"):
            try:
                value, end = decoder.raw_decode(self._text, at)
            except json.JSONDecodeError as error:
                raise UserValueError(
                    f"{self.place(error.pos)}: not valid JSON: {error.msg} at column {error.colno}"
                ) from error
            except RecursionError:
                raise UserValueError(f"{self.place(at)}: the JSON is nested too deeply") from None
            except ValueError as error:  # A number of thousands of digits.
                raise UserValueError(f"{self.place(at)}: {error}") from error
            yield at, value
            at = self._skip(end, marks)


def _json_rows(path: Path, text: str, known: Sequence[str]) -> Iterator[Row]:
    source = _Json(path, text)
    found = list(source.values())
    if len(found) == 1 and isinstance(whole := found[0][1], dict):
        inner = list(source.values(found[0][0], inside=True))[1::2]
        lists = [(at, value) for at, value in inner if isinstance(value, list)]
        named = [value for name, value in whole.items() if column_name(name) in known]
        is_wrapper = len(lists) == 1 and (not named or _are_rows(lists[0][1]))
        if is_wrapper and _suffix(path) == ".json":  # {"data": [row, row]}
            found = lists
        elif named and all(map(_is_column, named)):  # {"prompt": [cell, cell]}
            yield from _transposed(path, whole, known)
            return
    in_array = len(found) == 1 and isinstance(found[0][1], list)
    for index, (at, value) in enumerate(source.values(found[0][0], True) if in_array else found, 1):
        # An array is often all on one line.
        place = source.place(at) + (f" (item {index})" if in_array else "")
        cells = value if isinstance(value, dict) else {"": value}
        yield named_row(place, list(cells), list(cells.values()), known)


def _are_rows(values: list[Any]) -> bool:
    return all(isinstance(value, dict) and not {"content", "from"} & set(value) for value in values)


def _is_column(value: Any) -> bool:
    """Whether `value` is a column, as `datasets` and pandas write one.

    A list of messages is a cell, not a column.
    """
    is_list = isinstance(value, list) and not any(isinstance(cell, dict) for cell in value)
    return is_list or isinstance(value, dict)


def _transposed(path: Path, whole: dict[str, Any], known: Sequence[str]) -> Iterator[Row]:
    columns = {
        name: cells if isinstance(cells, dict) else dict(enumerate(cells))
        for name, cells in whole.items()
        if isinstance(cells, dict | list)
    }
    keys = dict.fromkeys(key for cells in columns.values() for key in cells)
    for index, key in enumerate(keys, 1):
        values = [cells.get(key) for cells in columns.values()]
        yield named_row(f"{path}, item {index}", list(columns), values, known)
