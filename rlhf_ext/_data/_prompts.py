"""Reads prompts from text files and tables."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlhf_ext._data import _arrow, _prose, _reading, _tables
from rlhf_ext._data._conversations import Turn, transcript, turn
from rlhf_ext._data._reader import USUAL, RowReader
from rlhf_ext._data._record import Prompt, PromptLike, RolloutPrompt
from rlhf_ext._data._rows import Row, field_types, named_row
from rlhf_ext._errors import UserTypeError, UserValueError

OPENINGS = Path(__file__).with_name("openings.txt")

_GUTENBERG = re.compile(r"(?im)^\*{3} ?(START|END) OF TH(?:E|IS) PROJECT GUTENBERG[^*]{0,500}.*")
# The start of JSON; a header with a usual column among others; or any header over a row.
_TABLE_START = re.compile(
    r'(?aim)\[?\s*\{\s*"|[\[{] *$|\["[^"\n]*",'
    r'|(?=.*[,;\t].*\n.*[,;\t])([\w "-]{0,30}[,;\t] ?)*"?(prompt|problem|question|answer)"?'
    r'([,;\t][\w "-]{0,30})*$'
    r'|"?\w*"?(?P<mark>[,;\t|])"?[a-z_]\w*( \w+)?"?((?P=mark)"?[\w ]*"?)* *\n.*(?P=mark)'
)


def read_prompts(
    path: Path, column: str | None = None, may_be_wrapped: bool = False
) -> list[Prompt]:
    """Reads prompts from a text file, one to a line, or from a table.

    A table has them in `column`, or in a column with one of the usual names.
    """
    if _tables.is_table(path):
        prompts = _from_table(path, RowReader(column))
    elif column is not None:
        raise UserValueError(f"prompt_column needs a table, such as a CSV file, got {path}")
    else:
        prompts = _from_lines(path, may_be_wrapped)
    if not prompts:
        raise UserValueError(f"{path} holds no prompts")
    return prompts


def read_prose(path: Path) -> str:
    """Reads a plain text file, and refuses one that looks like a table.

    Project Gutenberg's header and licence are left out.
    """
    text = _reading.read_text(path)
    if _TABLE_START.match(text.lstrip()[:2000]):
        number = text.count("\n", 0, len(text) - len(text.lstrip())) + 1
        raise UserValueError(
            f"{path}, line {number}: this looks like a table, not like plain text. Let the file's "
            "name end in .jsonl, .json, .csv or .tsv"
        )
    # Texts and marks in turn. A file may hold several books, or have lost its first mark.
    first, *rest = _GUTENBERG.split(text)
    parts = [first] * (not rest or rest[0].upper() == "END")
    parts += [rest[at + 1] for at in range(0, len(rest), 2) if rest[at].upper() == "START"]
    return "\n".join(parts)


def _from_lines(path: Path, may_be_wrapped: bool) -> list[Prompt]:
    text = read_prose(path)
    if not may_be_wrapped and (number := _prose.wrapped_at(text)):
        raise UserValueError(
            f"{path}, line {number}: the sentence runs on into the next line, as in a book. Pass "
            "--book to cut it into prompts, or --no-book if each line is one"
        )
    lines = [
        Prompt([turn("user", line.strip())], place=f"{path}, line {number}")
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]
    return lines[1:] if lines and lines[0].text.rstrip(":").casefold() in USUAL else lines


def filled_rows(path: Path, reader: RowReader) -> tuple[str, list[tuple[Row, str | list[Turn]]]]:
    """Reads a table. Returns the prompts' column, and each row with its cell in that column.

    Rows with a blank prompt are left out, with a warning.
    """
    rows = _tables.read_rows(path, reader.known)
    name = reader.column(rows[0]) if rows else ""
    filled, blank = [], []
    for row in rows:
        cell = reader.cell(row, name)
        if (cell if isinstance(cell, str) else transcript(cell)).strip():
            filled.append((row, cell))
        else:
            blank.append(row)
    if blank:
        warnings.warn(
            f"Rows with a blank prompt are left out: {len(blank)}, the first at {blank[0].place}.",
            stacklevel=2,
        )
    if not filled:
        raise UserValueError(f"{path} holds no prompts")
    return name, filled


def _from_table(path: Path, reader: RowReader) -> list[Prompt]:
    name, rows = filled_rows(path, reader)
    prompts = [reader.prompt(row, name, cell) for row, cell in rows]
    # A reward gets the same type for every row of a file.
    are_texts = all(isinstance(cell, str) or len(cell) == 1 for _, cell in rows)
    as_messages = any(prompt.as_messages for prompt in prompts)
    given = (prompt.turns[-1]["content"] if are_texts else list(prompt.turns) for prompt in prompts)
    return [
        replace(prompt, given=own, as_messages=as_messages)
        for prompt, own in zip(prompts, given, strict=True)
    ]


def as_prompts(prompts: Sequence[Any]) -> list[PromptLike]:
    """Checks a caller's prompts: each a text, a conversation or a row. Returns them as a list."""
    # Iterating over a table gives its columns' names.
    if (
        isinstance(prompts, str | Mapping)
        or not hasattr(prompts, "__getitem__")
        or hasattr(prompts, "columns")
    ):
        raise UserTypeError(
            "prompts must be a sequence of strings, conversations or rows, got "
            f"{type(prompts).__name__}"
        )
    reader, listed, source = RowReader(), [], "arrow" * hasattr(prompts, "features")
    kind = _arrow.type_of(prompts)
    types = field_types(kind) or {"prompt": kind}
    for index, prompt in enumerate(prompts):
        if not isinstance(prompt, PromptLike | Mapping | list | tuple):
            raise UserTypeError(
                "prompts must be strings, conversations or rows, got a "
                f"{type(prompt).__name__} at index {index}"
            )
        if isinstance(prompt, RolloutPrompt):
            prompt = prompt.whole
        elif not isinstance(prompt, PromptLike):
            cells = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
            row = named_row(f"prompt {index}", cells.items(), (), source)._replace(types=types)
            name = reader.column(row)
            prompt = reader.prompt(row, name, reader.cell(row, name))
        listed.append(prompt)
    if not listed:
        raise UserValueError("prompts must not be empty")
    return listed
