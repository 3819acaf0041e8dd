"""Reads labels in the paper's format, in TRL's and hh-rlhf's, and in our own export's."""

import dataclasses
import math
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf_ext._data import (
    Prompt,
    PromptLike,
    Row,
    RowReader,
    Turn,
    check_version,
    is_blank,
    parsed,
    read_rows,
    text_of,
    text_or_turns,
    turns_of,
    warn_of_unused,
)
from rlhf_ext._errors import UserValueError
from rlhf_ext.feedback._labels._comparisons import KINDS, Label

FORMAT_VERSION = 1
_KNOWN: tuple[str, ...] = ("prompt", "chosen", "rejected", "query", "sample0", "responses", "best")
_KNOWN += ("chosen_messages", "rejected_messages")
# The other columns that are read, and those of our own export.
_FACTS: tuple[str, ...] = (
    "score_chosen",
    "score_rejected",
    "kind",
    "format",
    "query_id",
    "sources",
    "labeler",
)
_FACTS += ("instructions",)
_GPT2_TOKENS, _PADDING = 50257, 50259
_NO_PROMPT = re.compile(r"(.*[_ ])?(u?u?id|source|model|split|category|subset|lang(uage)?)")
_REPLY = "\n\nAssistant:"

Decode = Callable[[list[int]], str]


def read_labels(path: Path, decode: Decode, reader: RowReader | None = None) -> list[Label]:
    """Reads a file of labels in any of the known formats. `decode` turns GPT-2's ids into text.

    If the replies of every pair in the file start with their prompt, they lose it.
    """
    reader = reader or RowReader()
    if not (rows := read_rows(path, (*_KNOWN, *reader.known[:1]))):
        raise UserValueError(f"{path} holds no labels")
    # Over the whole file, so that a row that lacks its last sample is noticed.
    names = {name for row in rows for name in row.cells if re.fullmatch(r"sample\d{1,3}", name)}
    samples = max((int(name.removeprefix("sample")) + 1 for name in names), default=0)
    labels, pairs = list[Label](), list[int]()
    has_prompts = any(map(reader.candidates, rows))
    for row in rows:
        is_pair = bool({*_sides(row)} & {*row.cells})
        pairs += [len(labels)] * (is_pair and bool(reader.candidates(row)))
        if is_pair:
            labels.append(_pair(row, reader, has_prompts))
        else:
            labels.append(_best_of(row, reader, samples, decode))
    shortened = {at: _without_prompt(labels[at]) for at in pairs}
    if all(shortened.values()):
        labels = [shortened.get(at) or label for at, label in enumerate(labels)]
    warn_of_unused((label.prompt for label in labels), [*_KNOWN, *_FACTS, *names])
    for what, found in [
        ("Labels with no prompt", [not text_of(label.prompt) for label in labels]),
        ("Labels with a score that is no number are left out", [x.unscored for x in labels]),
    ]:
        if any(found):
            first = rows[found.index(True)].place
            warnings.warn(f"{what}: {sum(found)}, the first at {first}.", stacklevel=1)
    return labels


def _sides(row: Row) -> tuple[str, str]:
    suffix = "_messages" * (not is_blank(row.cells.get("chosen_messages")))
    return f"chosen{suffix}", f"rejected{suffix}"


def _cell(row: Row, name: str, listed: str | None = None) -> Any:
    """Returns a cell that must not be blank.

    A spreadsheet holds a list as text, which is parsed if it matches the pattern `listed`.
    """
    cell = row.cells.get(name)
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        raise row.error(f"{name} is missing")
    if listed and row.source == "text" and re.fullmatch(listed, cell.strip(), re.DOTALL):
        if ids := re.fullmatch(r"\[([\d,\s]+)\]", cell.strip()):
            return [int(number) for number in re.findall(r"\d+", ids[1])]
        if (found := parsed(cell)) is None:
            raise row.error(f"{name} looks like a list, but is not one: {cell!r:.60}")
        return found
    return cell


def _turns(row: Row, name: str) -> str | list[Turn]:
    """Reads a cell that must not be blank, as text or as a conversation."""
    _cell(row, name)
    return text_or_turns(row, name)


def _prompt(row: Row, reader: RowReader) -> Prompt | None:
    """The row's prompt, or None if it has no column for one."""
    if not (names := reader.candidates(row)) and reader.known[1:]:
        return None
    name = names[0] if len(names) == 1 else reader.column(row)
    return reader.prompt(
        row, name, reader.cell(row, name) if name == "turns" else _turns(row, name)
    )


def _pair(row: Row, reader: RowReader, has_prompts: bool) -> Label:
    """Reads `chosen` and `rejected`. `has_prompts` says that the file has a column of prompts."""
    chosen, rejected = (_turns(row, side) for side in _sides(row))
    responses: tuple[PromptLike, PromptLike]
    if isinstance(chosen, str) and isinstance(rejected, str):
        prompt, responses = _prompt(row, reader), (chosen, rejected)
        if prompt is None:
            start = _shared_start(chosen, rejected)
            prompt, responses = (
                _guessed(row, reader, start, has_prompts),
                (chosen[len(start) :], rejected[len(start) :]),
            )
    elif isinstance(chosen, list) and isinstance(rejected, list):
        shared = min(len(chosen), len(rejected)) - 1
        shared = next((i for i in range(shared) if chosen[i] != rejected[i]), shared)
        if any(one["role"] == "user" for one in chosen[:shared]):
            prompt = reader.prompt(row, "chosen", chosen[:shared], whole=True)
        else:
            prompt = _prompt(row, reader)
            if prompt is None or not prompt.text:
                prompt = _guessed(row, reader, "", has_prompts)
            if shared := int(shared > 0 and chosen[0]["role"] == "system"):
                others = [one for one in prompt.turns if one != chosen[0]]
                prompt = dataclasses.replace(prompt, turns=[chosen[0], *others])
        responses = Prompt(chosen[shared:]), Prompt(rejected[shared:])
    else:
        raise row.error("chosen and rejected must both be text, or both be lists of messages")
    cells = [row.cells.get(f"score_{side}") for side in ("chosen", "rejected")]
    unscored = any(x not in (None, "") and not math.isfinite(_number(x)) for x in cells)
    tie = _number(cells[0]) == _number(cells[1])
    return Label(prompt, responses, None if tie or unscored else 0, _kind(row), unscored)


def _guessed(row: Row, reader: RowReader, start: str, has_prompts: bool) -> Prompt:
    """The prompt of a row that has no column for one. Any other text there may really be it."""
    if has_prompts and not start.endswith(_REPLY):
        raise row.error("prompt is missing")
    prompt = reader.prompt(row, "chosen", start)
    texts = [name for name, cell in row.cells.items() if isinstance(cell, str | list) and name]
    others = [
        name
        for name in texts
        if row.names[name] in prompt.unused and name not in (*_KNOWN, *_FACTS)
    ]
    others = [name for name in others if not _NO_PROMPT.fullmatch(name)]
    if start.endswith(_REPLY):
        return prompt
    cells = {name: row.cells[name] for name in others}
    unread = [n for n, x in cells.items() if str(x) not in start and not math.isfinite(_number(x))]
    return dataclasses.replace(prompt, unread=[*prompt.unread, *unread])


def _number(cell: Any) -> float:
    """Parses a number, with a point or a comma. Anything else is NaN."""
    try:
        return float(str(cell).replace(",", "."))
    except ValueError:
        return math.nan


def _without_prompt(label: Label) -> Label | None:
    """The label with its prompt cut from the replies, if both start with it in whole words."""
    asked = turns_of(label.prompt)[-1]["content"]
    shortened = []
    for reply in label.responses:
        if isinstance(reply, Prompt) or not reply.startswith(asked):
            return None
        shortened.append(rest := reply.removeprefix(asked))
        if re.fullmatch(r"\w\w", asked[-1:] + rest[:1]):  # "Nobody" does not repeat "No".
            return None
    return dataclasses.replace(label, responses=tuple(shortened))


def _shared_start(first: str, second: str) -> str:
    """The two texts' common prefix, up to hh-rlhf's last mark for a reply or else a word's end."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071
    if _REPLY in shared:
        return shared[: shared.rindex(_REPLY) + len(_REPLY)]
    words = re.match(r"(.*\S)\s", shared, re.DOTALL)
    return words[1] if words else ""


def _best_of(row: Row, reader: RowReader, samples: int, decode: Decode) -> Label:
    def text(name: str) -> str:
        cell = _cell(row, name, r"\[[\d,\s]+\]")
        if not isinstance(cell, list):
            return row.checked_text(name, cell)
        ids = list(map(_whole, cell))
        for given, id in zip(cell, ids, strict=True):
            if id is None or (id >= _GPT2_TOKENS and id != _PADDING):
                raise row.error(f"{name} must hold GPT-2's token ids, got {given!r:.40}")
        return decode([id for id in ids if id is not None and id != _PADDING])

    if "responses" in row.cells:
        check_version(row.place, _whole(row.cells.get("format") or FORMAT_VERSION), FORMAT_VERSION)
        listed = _cell(row, "responses", r"\[.*\]")
        if not isinstance(listed, list):
            raise row.error(f"responses must be a list, got {listed!r:.60}")
        responses = [row.checked_text("each response", response) for response in listed]
        if is_blank(row.cells.get("messages")) or "query_id" not in row.cells:
            prompt = _prompt(row, reader)
            if prompt is None or not prompt.text:
                raise row.error("prompt is missing")
        else:  # In our export, `prompt` is then only the text that people read.
            prompt = reader.prompt(row, "messages", _turns(row, "messages"), ["prompt"])
    elif samples:
        responses = [text(f"sample{number}") for number in range(samples)]
        name = "query" if "query" in row.cells else "prompt"
        prompt = reader.prompt(row, name, text(name))
    else:
        raise row.error(
            "expected chosen and rejected, or responses and best, or sample0, sample1, ... and "
            f"best, got {', '.join(row.cells) or 'a bare value'}"
        )
    if len(responses) < 2:
        raise row.error(f"a label needs at least two responses, got {len(responses)}")
    best = _cell(row, "best")
    if str(best).strip().casefold() == "tie":
        return Label(prompt, tuple(responses), None, _kind(row))
    if (index := _whole(best)) not in range(len(responses)):
        raise row.error(f'best must be from 0 to {len(responses) - 1}, or "tie", got {best!r:.40}')
    return Label(prompt, tuple(responses), index, _kind(row))


def _whole(cell: Any) -> int | None:
    """Parses a whole number, or returns None. A spreadsheet may write 2 as 2.0 or 2,00."""
    found = re.fullmatch(r"\+?(\d+)([.,]0{1,2})?", str(cell).strip())
    return int(found[1]) if found else None


def _kind(row: Row) -> str:
    kind = str(row.cells.get("kind")).strip().casefold()
    return kind if kind in KINDS else "unknown"
