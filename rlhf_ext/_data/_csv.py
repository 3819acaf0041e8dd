"""Reads the rows of a CSV or TSV file."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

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


def _header(path: Path, lines: list[str], known: Sequence[str]) -> tuple[int, str]:
    """The first line with a known column that is under nothing but titles, and its delimiter."""
    filled = (at for at, line in enumerate(lines) if line.strip(_DELIMITERS + ' "\n'))
    found, refused = None, 0
    for at in itertools.islice(filled, _HEADER_WITHIN):
        readers = {
            d: csv.reader([lines[at]], delimiter=d, skipinitialspace=True) for d in _DELIMITERS
        }
        splits = {d: list(map(column_name, next(reader))) for d, reader in readers.items()}
        delimiter = max(splits, key=lambda d: (bool({*splits[d]} & {*known}), len(splits[d])))
        names = list(filter(None, cells := splits[delimiter]))
        are_names = all(re.fullmatch(r"[^\W\d][\w -]{0,30}", name) for name in names)
        # A title may say "Prompts" too, so a surer header below it wins.
        sure = are_names and (known[0] in names or (found and names[1:] and at == found[0] + 1))
        if {*names} & {*known} and (sure or not (found or refused)):
            found = at, delimiter if cells[1:] else _NO_DELIMITER
            if (known[0] in names and (names[1:] or not cells[1:])) or (are_names and names[1:]):
                break
        elif names[1:] and "".join(lines[at + 1 : at + 2]).strip(_DELIMITERS + ' "\n'):
            refused = refused or at + 1  # No title has several cells and a row right under it.
            if are_names:
                break
    if not found:
        at = refused - 1 if refused else next(i for i, line in enumerate(lines) if line.strip())
        raise UserValueError(
            f"{path}, line {at + 1}: expected a header with one of the columns {', '.join(known)}, "
            f"got {lines[at].strip()!r:.80}. --prompt-column names any other"
        )
    return found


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
