"""Reads prompts with their completions from a table."""

import warnings
from dataclasses import replace
from pathlib import Path

from rlhf_ext._data._conversations import Turn, turn
from rlhf_ext._data._prompts import filled_rows
from rlhf_ext._data._reader import CONVERSATIONS, RowReader
from rlhf_ext._data._record import Prompt
from rlhf_ext._data._rows import Row, column_name
from rlhf_ext._data._weights import LOSS_FIELDS, is_learned, row_labels, row_weights

COMPLETIONS = ("completion", "response", "summary", "highlights", "reference", "output", "answer")


def read_completions(
    path: Path,
    reader: RowReader,
    column: str | None = None,
    required: bool = True,
    learn_all: bool = False,
) -> list[tuple[Prompt, Prompt]]:
    """Reads each row as a conversation up to its last reply to learn, and that reply.

    Any earlier reply has a `weight`, 1 or 0. The list is empty if the file has no completions, and
    none are `required` or named. `learn_all` is the setting of `sft`.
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
    labels = [None] * len(rows) if learn_all else row_labels([row for row, _ in rows])
    pairs, unwanted = [], 0
    for (row, _), label in zip(rows, labels, strict=True):
        wanted = {} if learn_all else row_weights(row)
        if label is not None:
            wanted["label"] = label
        used = [*present[:1], *wanted]
        prompt = reader.prompt(row, name, reader.cell(row, name), used, whole=not present)
        turns = [*prompt.turns, *(_completion(reader, row, present[0], prompt) if present else ())]
        start = len(prompt.turns) if present else 1
        replies = [at for at, one in enumerate(turns) if at >= start and _is_reply(one)]
        if not replies:
            raise row.error(f"{[*present, name][0]} is missing a reply to learn from")
        learned = [at for at in replies if learn_all or is_learned(row, turns[at])]
        if not learned or not all(wanted.values()):
            unwanted += 1
            continue
        *earlier, last = (
            _weighted(one, at in learned) for at, one in enumerate(turns[: learned[-1] + 1])
        )
        pairs.append((replace(prompt, turns=earlier), Prompt([last])))
    if unwanted:
        if not pairs:
            raise first.error("every reply in the file is marked as not to be learned")
        warnings.warn(f"Rows marked as not to be learned are left out: {unwanted}.", stacklevel=1)
    return pairs


def _is_reply(one: Turn) -> bool:
    return one["role"] == "assistant" and bool(
        one["content"].strip() or {*one} - {"role", "content", *LOSS_FIELDS}
    )


def _weighted(one: Turn, learned: bool) -> Turn:
    return one | {"weight": int(learned)} if _is_reply(one) else one


def _completion(reader: RowReader, row: Row, name: str, prompt: Prompt) -> list[Turn]:
    cell = str(row.cells[name]) if type(row.cells.get(name)) is int else reader.cell(row, name)
    turns = [turn("assistant", cell)] if isinstance(cell, str) else cell
    turns = (
        turns[len(prompt.turns) :] or turns if turns[: len(prompt.turns)] == prompt.turns else turns
    )
    return turns if turns[1:] else [turns[0] | {"role": "assistant"}]
