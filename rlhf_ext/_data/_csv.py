"""Reads the rows of a CSV or TSV file."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_ext._data._rows import Row, column_name, named_row
from rlhf_ext._errors import UserValueError

_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
_HEADER_WITHIN = 20


def csv_rows(path: Path, text: str, known: Sequence[str], is_tsv: bool) -> Iterator[Row]:
    if text.startswith("```"):  # Its closing line would be read as a row.
        raise UserValueError(f"{path} is inside a Markdown code fence: delete the lines with ```")
    if not text.strip():
        return
    lines = io.StringIO(text).readlines()
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    start, delimiter = _header(path, lines, known)
    try:
        (place, header), *body = _records(path, lines, start, delimiter, csv.QUOTE_MINIMAL)
    except ValueError:
        if delimiter != "\t" and not is_tsv:
            raise
        # TSV is as often written with no quoting, and a quote is then part of the text.
        (place, header), *body = _records(path, lines, start, delimiter, csv.QUOTE_NONE)
    named_row(place, zip(header, header, strict=True), known)  # Refuses a name that comes twice.
    even = delimiter == "\t" and len({x.count("\t") for x in lines[start:] if x.strip()}) == 1
    for place, cells in body:
        if even and any("\n" in cell for cell in cells):
            raise UserValueError(f"{place}: a quote runs on over lines that look like rows")
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserValueError(
                f"{place}: {len(cells)} cells under a header of {len(header)}: put text that holds "
                f"{delimiter!r} in double quotes"
            )
        if cells != header and any(cell.strip() for cell in cells):
            pairs = itertools.zip_longest(header, cells[: len(header)], fillvalue="")
            yield named_row(place, pairs, (), "text")


class _Line(NamedTuple):
    at: int
    delimiter: str
    cells: list[str]
    names: set[str]  # The cells that are not blank.
    are_names: bool  # Whether it has several, and all could be names of columns.


def _line(at: int, text: str, known: Sequence[str]) -> _Line:
    readers = {d: csv.reader([text], delimiter=d, skipinitialspace=True) for d in _DELIMITERS}
    splits = {d: list(map(column_name, next(reader))) for d, reader in readers.items()}
    best = max(splits, key=lambda d: (bool({*splits[d]} & {*known}), len(splits[d])))
    names = {*splits[best]} - {""}
    plain = len(names) > 1 and all(re.fullmatch(r"[^\W\d][\w -]{0,30}", name) for name in names)
    return _Line(at, best if splits[best][1:] else _NO_DELIMITER, splits[best], names, plain)


def _header(path: Path, lines: list[str], known: Sequence[str]) -> tuple[int, str]:
    """The first line with a known column that is under nothing but titles, and its delimiter."""
    filled = (at for at, line in enumerate(lines) if line.strip(_DELIMITERS + ' "\n'))
    first = [_line(at, lines[at], known) for at in itertools.islice(filled, _HEADER_WITHIN)]
    wrong = [line.at for line in first] or [0]
    if found := [n for n, line in enumerate(first) if line.names & {*known}]:
        sure = [n for n in found if first[n].are_names and known[0] in first[n].names]
        top = first[found[0]]
        # A title may say "Prompts" too, with the header under it.
        if not (top.are_names or (known[0] in top.names and len(top.names) > 1)):
            found = [*sure, *(n for n in found if n == found[0] + 1), *found]
        header = first[found[0]]
        # A full row of its width, with a row right under it, is no title.
        wrong = [
            line.at
            for line in first[: found[0]]
            if len(line.cells) == len(header.cells) > 1 and all(line.cells[1:])
            if lines[line.at + 1].strip() and (line.are_names or found[0] not in sure)
        ]
    if wrong:
        raise UserValueError(
            f"{path}, line {wrong[0] + 1}: expected a header with one of the columns "
            f"{', '.join(known)}, got {lines[wrong[0]].strip()!r:.80}. --prompt-column names others"
        )
    return header.at, header.delimiter


def _records(
    path: Path, lines: list[str], start: int, delimiter: str, quoting: Any
) -> Iterator[tuple[str, list[str]]]:
    # `a, "b, c"` is two cells, but a space that starts a cell may be a response's first.
    spaced = f"{delimiter} " in lines[start] and delimiter != "\t"
    options = {"quoting": quoting, "strict": True, "skipinitialspace": spaced}
    reader, number = csv.reader(lines[start:], delimiter=delimiter, **options), start + 1
    try:
        for cells in reader:
            yield f"{path}, line {number}", cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserValueError(
            f"{path}, line {number}: a quote is not closed, or text follows it: write a quote in "
            'text as "", and put the whole cell in quotes'
        ) from error
