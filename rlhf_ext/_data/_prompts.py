"""Reads prompts from text files and tables."""

import re
import warnings
from pathlib import Path
from typing import Any

from rlhf_ext._data import _files, _prose, _tables
from rlhf_ext._errors import UserValueError

OPENINGS = Path(__file__).with_name("openings.txt")

_USUAL = ("prompt", "prompts")
_OTHERS = ("query", "question", "instruction", "input", "text")
PROMPT_COLUMNS = (*_USUAL, *_OTHERS)
# The start of JSON, or a header with a column for prompts among others.
_TABLE_START = re.compile(
    r'(?i)\[?\s*\{\s*"|[\[{]$|\["[^"]*",|(?=.*[,;\t]\w)(\w*[,;\t])*prompt([,;\t](\w[\w ]*)?)*$'
)


def read_prompts(path: Path, column: str | None = None, may_be_wrapped: bool = False) -> list[str]:
    """Reads prompts from a text file, one to a line, or from a table.

    A table has them in `column`, or in a column with one of the usual names.
    """
    if _tables.is_table(path):
        prompts = [prompt for prompt, _ in rows_with_prompts(path, column)]
    elif column is not None:
        raise UserValueError(f"prompt_column needs a JSON, JSONL, CSV or TSV file, got {path}")
    else:
        prompts = _from_lines(path, may_be_wrapped)
    if not prompts:
        raise UserValueError(f"{path} holds no prompts")
    return prompts


def read_prose(path: Path) -> str:
    """Reads a plain text file, and refuses one that looks like a table."""
    text = _files.read_text(path)
    if _TABLE_START.match(text.lstrip().partition("\n")[0].rstrip()):
        number = text.count("\n", 0, len(text) - len(text.lstrip())) + 1
        raise UserValueError(
            f"{path}, line {number}: this looks like a table, not like plain text. Let the file's "
            "name end in .jsonl, .json, .csv or .tsv"
        )
    return text


def _from_lines(path: Path, may_be_wrapped: bool) -> list[str]:
    text = read_prose(path)
    if not may_be_wrapped and (number := _prose.wrapped_at(text)):
        raise UserValueError(
            f"{path}, line {number}: the sentence runs on into the next line, as in a book. Pass "
            "--book to cut it into prompts, or --no-book if each line is one"
        )
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    return lines[1:] if lines and lines[0].rstrip(":").casefold() in _USUAL else lines


def rows_with_prompts(path: Path, column: str | None) -> list[tuple[str, _tables.Row]]:
    """Reads a table as (prompt, row) pairs. Leaves out blank prompts, with a warning."""
    known = PROMPT_COLUMNS if column is None else (_tables.column_name(column),)
    if not (rows := _tables.read_rows(path, known)):
        return []
    bare = [""] if list(rows[0].cells) == [""] else []
    present = [name for name in known if name in rows[0].cells] or bare
    if not present or (len(present) > 1 and present[0] not in _USUAL):
        raise rows[0].error(
            f"cannot tell which of the columns {', '.join(filter(None, rows[0].cells))} holds the "
            "prompts: name it with --prompt-column"
        )
    cells = [(text_of(row, present[0]), row) for row in rows]
    if blank := [row for text, row in cells if not text.strip()]:
        warnings.warn(
            f"Rows with a blank prompt are left out: {len(blank)}, the first at {blank[0].place}.",
            stacklevel=2,
        )
    return [(text.strip() if row.is_text else text, row) for text, row in cells if text.strip()]


def text_of(row: _tables.Row, name: str) -> str:
    """Returns a cell's text. The cell may also be a conversation of one turn."""
    if name not in row.cells:
        raise row.error(f"there is no {name or 'bare string, as in the first row'}")
    cell: Any = row.cells[name]
    if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], dict):
        cell = cell[0].get("content", cell)
    return row.checked_text(name or "a prompt", "" if cell is None else cell)
