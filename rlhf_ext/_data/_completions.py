"""Reads prompts with their completions from a table."""

from pathlib import Path

from rlhf_ext._data._conversations import Prompt, Turn, transcript
from rlhf_ext._data._prompts import filled_rows
from rlhf_ext._data._rows import CONVERSATIONS, RowReader
from rlhf_ext._data._tables import Row, column_name

_USUAL = ("completion", "response", "summary", "highlights", "reference", "output", "answer")


def read_completions(
    path: Path,
    prompt_column: str | None,
    column: str | None,
    required: bool = True,
    verbatim: bool = False,
) -> list[tuple[Prompt, str]]:
    """Reads (prompt, completion) pairs from a table. A conversation gives one for each reply.

    The list is empty if the file has no completions, and none are `required` or named.
    """
    reader = RowReader(prompt_column, verbatim)
    name, rows = filled_rows(path, reader)
    first, first_cell = rows[0]
    present = [n for n in ((column_name(column),) if column else _USUAL) if n in first.cells]
    whole = [name] if _has_reply(first_cell) else [n for n in CONVERSATIONS if n in first.cells]
    if whole and not column and (not present or _has_reply(first_cell)):
        return [pair for row, _ in rows for pair in _replies(reader, row, whole[0])]
    if not present and not required and not column:
        return []
    if not present or (len(present) > 1 and present[0] != _USUAL[0]):
        raise first.error(
            f"expected a column {column or _USUAL[0]}, got {', '.join(first.cells)}: "
            "name it with --completion-column"
        )
    pairs = []
    for row, cell in rows:
        if type(answer := row.cells.get(present[0])) is int:
            answer = str(answer)
        else:
            answer = reader.cell(row, present[0])
        if not isinstance(answer, str) and answer[1:]:
            raise row.error(f"{present[0]} must be one reply, got {len(answer)} messages")
        if not (completion := answer if isinstance(answer, str) else transcript(answer)).strip():
            raise row.error(f"{present[0]} is missing")
        prompt = reader.prompt(row, name, cell)
        prompt.unread = [other for other in prompt.unread if other != present[0]]
        pairs.append((prompt, completion))
    return pairs


def _has_reply(cell: str | list[Turn]) -> bool:
    return not isinstance(cell, str) and len(cell) > 1 and cell[-1]["role"] == "assistant"


def _replies(reader: RowReader, row: Row, name: str) -> list[tuple[Prompt, str]]:
    """Each of the assistant's turns in a whole conversation, after all that came before it."""
    cell = reader.cell(row, name)
    turns = reader.conversation(row, name, cell)
    unread = reader.unread(row, name, turns)
    pairs = [
        (Prompt.of(turns[:at]).at(row.place, unread), one["content"])
        for at, one in enumerate(turns)
        if at and one["role"] == "assistant" and one["content"].strip()
    ]
    if not pairs:
        raise row.error(f"{name} has no reply of the assistant's to learn from")
    return pairs
