"""Reads prompts with their completions from a table."""

import warnings
from pathlib import Path
from typing import Any

from rlhf_ext._data._conversations import Prompt, Turn, turn
from rlhf_ext._data._prompts import filled_rows
from rlhf_ext._data._reader import CONVERSATIONS, RowReader
from rlhf_ext._data._rows import Row, column_name, is_blank

COMPLETIONS = ("completion", "response", "summary", "highlights", "reference", "output", "answer")


def read_completions(
    path: Path,
    reader: RowReader,
    column: str | None = None,
    required: bool = True,
    per_reply: bool = False,
    learn_all: bool = False,
) -> list[tuple[Prompt, Prompt]]:
    """Reads each row as a conversation up to its last reply to learn, and that reply.

    Any earlier reply has a `weight`, 1 or 0. The list is empty if the file has no completions, and
    none are `required` or named. The last two arguments are settings of `sft`.
    """
    name, rows = filled_rows(path, reader)
    first, cell = rows[0]
    present = [n for n in ((column_name(column),) if column else COMPLETIONS) if n in first.cells]
    has_reply = isinstance(cell, list) and any(one["role"] == "assistant" for one in cell[1:][-1:])
    whole = [name] if has_reply else [n for n in CONVERSATIONS if n in first.cells]
    if whole and not column and (not present or has_reply):
        name, present = whole[0], []
    elif not present and not required and not column:
        return []
    elif not present or (len(present) > 1 and present[0] != COMPLETIONS[0]):
        raise first.error(
            f"expected a column {column or COMPLETIONS[0]}, got {', '.join(first.cells)}: "
            "name it with --completion-column"
        )
    labels = [None] * len(rows) if learn_all else _labels([row for row, _ in rows])
    pairs, unwanted = [], 0
    for (row, _), label in zip(rows, labels, strict=True):
        used = [*present[:1], *["label"] * (label is not None)]
        prompt = reader.prompt(row, name, reader.cell(row, name), used, whole=not present)
        turns = [*prompt.turns, *(_completion(reader, row, present[0], prompt) if present else ())]
        start = len(prompt.turns) if present else 1
        replies = [at for at, one in enumerate(turns) if at >= start and _is_reply(one)]
        if not replies:
            raise row.error(f"{[*present, name][0]} is missing a reply to learn from")
        learned = [at for at in replies if learn_all or _weight(row, turns[at])]
        for at, one in enumerate(turns):
            turns[at] = (
                one | {"weight": int(at in learned and not per_reply)} if _is_reply(one) else one
            )
        if not learned or label is False:
            unwanted += 1
            continue
        for at in learned if per_reply else learned[-1:]:
            pairs.append((Prompt.of(turns[:at], prompt), Prompt.of([turns[at] | {"weight": 1}])))
    if unwanted:
        if not pairs:
            raise first.error("every reply in the file is marked as not to be learned")
        warnings.warn(f"Rows marked as not to be learned are left out: {unwanted}.", stacklevel=1)
    return pairs


def _labels(rows: list[Row]) -> list[Any]:
    """Whether each row is to be learned, as in KTO's sets. None for all if no `label` says so."""
    cells = (row.cells.get("label") for row in rows)
    texts = [
        "" if is_blank(cell) else str(cell).strip().casefold().removesuffix(".0") for cell in cells
    ]
    if "false" not in texts and not ("0" in texts and {*texts} <= {"0", "1", ""}):
        return [text == "true" or None for text in texts]
    for row, text in zip(rows, texts, strict=True):
        if text not in ("true", "false"):  # 0 and 1 may as well be classes.
            raise row.error(f"label must be true or false, got {text!r}. --learn-all ignores it")
    return [text == "true" for text in texts]


def _is_reply(one: Turn) -> bool:
    return one["role"] == "assistant" and bool(
        one["content"].strip() or {*one} - {"role", "content", "weight"}
    )


def _weight(row: Row, one: Turn) -> bool:
    if (weight := one.get("weight", 1)) not in (0, 1):
        raise row.error(f"a turn's weight must be 0 or 1, got {weight!r:.40}")
    return bool(weight)


def _completion(reader: RowReader, row: Row, name: str, prompt: Prompt) -> list[Turn]:
    cell = str(row.cells[name]) if type(row.cells.get(name)) is int else reader.cell(row, name)
    turns = [turn("assistant", cell)] if isinstance(cell, str) else cell
    turns = (
        turns[len(prompt.turns) :] or turns if turns[: len(prompt.turns)] == prompt.turns else turns
    )
    return turns if turns[1:] else [turns[0] | {"role": "assistant"}]
