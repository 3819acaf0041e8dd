"""Reads labels in the paper's format, in TRL's and hh-rlhf's, and in our own export's."""

import dataclasses
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf_ext._data import (
    Prompt,
    Row,
    RowReader,
    Turn,
    check_version,
    parsed,
    read_rows,
    text_or_turns,
    transcript,
    turn,
    turns_of,
)
from rlhf_ext._errors import UserValueError
from rlhf_ext.feedback._labels._comparisons import KINDS, Label

FORMAT_VERSION = 1
_KNOWN = ("prompt", "chosen", "rejected", "query", "sample0", "responses", "best")
_GPT2_TOKENS, _PADDING = 50257, 50259
_REPLY = "\n\nAssistant:"

Decode = Callable[[list[int]], str]


def read_labels(path: Path, decode: Decode, verbatim: bool = False) -> list[Label]:
    """Reads a file of labels in any of the known formats. `decode` turns GPT-2's ids into text."""
    if not (rows := read_rows(path, _KNOWN)):
        raise UserValueError(f"{path} holds no labels")
    # Over the whole file, so that a row that lacks its last sample is noticed.
    names = {name for row in rows for name in row.cells if re.fullmatch(r"sample\d{1,3}", name)}
    samples = max((int(name.removeprefix("sample")) + 1 for name in names), default=0)
    reader = RowReader(verbatim=verbatim)
    labels = [
        _pair(row, reader)
        if {"chosen", "rejected"} & set(row.cells)
        else _best_of(row, reader, samples, decode)
        for row in rows
    ]
    labels = [_placed(label, row, verbatim) for label, row in zip(labels, rows, strict=True)]
    if bare := [row for row, label in zip(rows, labels, strict=True) if not label.prompt]:
        warnings.warn(
            f"Labels with no prompt: {len(bare)}, the first at {bare[0].place}.", stacklevel=1
        )
    return labels


def _placed(label: Label, row: Row, verbatim: bool) -> Label:
    """The label, with a prompt that knows its row."""
    if isinstance(label.prompt, Prompt) and not verbatim:
        return label
    # With no prompt, any other text in the row may be it.
    texts = [name for name, cell in row.cells.items() if isinstance(cell, str) and " " in cell]
    unread = [] if label.prompt else [name for name in texts if name not in _KNOWN]
    prompt = Prompt.of([turn("user", str(label.prompt))]).at(row.place, unread)
    return dataclasses.replace(label, prompt=prompt)


def _cell(row: Row, name: str, listed: str | None = None) -> Any:
    """Returns a cell that must not be blank.

    A spreadsheet holds a list as text, which is parsed if it matches the pattern `listed`.
    """
    cell = row.cells.get(name)
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        raise row.error(f"{name} is missing")
    if listed and row.is_text and re.fullmatch(listed, cell.strip(), re.DOTALL):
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


def _prompt(row: Row, reader: RowReader) -> str | None:
    """The row's prompt, or None if it has no column for one."""
    if not (names := reader.candidates(row)):
        return None
    if names[1:]:
        raise row.error(f"cannot tell which of {', '.join(names)} is the prompt: rename it prompt")
    return reader.prompt(row, names[0], _turns(row, names[0]))


def _pair(row: Row, reader: RowReader) -> Label:
    chosen, rejected = _turns(row, "chosen"), _turns(row, "rejected")
    if isinstance(chosen, str) and isinstance(rejected, str):
        if (prompt := _prompt(row, reader)) is None:
            prompt = _shared_start(chosen, rejected)
        asked = turns_of(prompt)[-1]["content"]
        if _repeats(chosen, asked) and _repeats(rejected, asked):
            chosen, rejected = chosen[len(asked) :], rejected[len(asked) :]
    elif isinstance(chosen, list) and isinstance(rejected, list):
        shared = min(len(chosen), len(rejected)) - 1
        shared = next((i for i in range(shared) if chosen[i] != rejected[i]), shared)
        if shared:
            turns = reader.conversation(row, "chosen", chosen[:shared])
            prompt = Prompt.of(turns).at(row.place, reader.unread(row, "chosen", turns))
        else:
            prompt = _prompt(row, reader) or ""
        chosen, rejected = transcript(chosen[shared:]), transcript(rejected[shared:])
    else:
        raise row.error("chosen and rejected must both be text, or both be lists of messages")
    scores = [row.cells.get(f"score_{side}") for side in ("chosen", "rejected")]
    scores = scores if reader.verbatim else list(map(_number, scores))
    tie = scores[0] not in (None, "") and scores[0] == scores[1]
    return Label(prompt, (chosen, rejected), None if tie else 0, _kind(row))


def _number(cell: Any) -> Any:
    """Parses a number, with a point or a comma. Anything else is returned as it is."""
    try:
        return float(str(cell).replace(",", "."))
    except ValueError:
        return cell


def _repeats(response: str, prompt: str) -> bool:
    """Whether `response` starts with `prompt`, in whole words: "Nobody" does not repeat "No"."""
    border = prompt[-1:] + response[len(prompt) : len(prompt) + 1]
    return response.startswith(prompt) and not re.fullmatch(r"\w\w", border)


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
        prompt = _prompt(row, reader) or _cell(row, "prompt")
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
