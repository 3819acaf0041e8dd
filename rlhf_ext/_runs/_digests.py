"""The hashes by which a resumed run knows its data again."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf_ext import _data
from rlhf_ext._data import Prompt, PromptLike
from rlhf_ext._settings import FORMAT, removed_in_use


def _as_json(value: object) -> str:
    return value.text if isinstance(value, Prompt) else str(value)


def digest_of(values: Sequence[Any]) -> str:
    """The SHA-256 of the values as JSON, in which a prompt is its text."""
    digest = hashlib.sha256()
    for part in json.JSONEncoder(default=_as_json).iterencode(values):
        digest.update(part.encode())
    return digest.hexdigest()


def _prompts_in(items: Iterable[Any]) -> list[PromptLike]:
    """The prompts and replies among the items, each of which may be a tuple."""
    parts = (part for item in items for part in (item if isinstance(item, tuple) else [item]))
    return [part for part in parts if isinstance(part, PromptLike)]


def digests_of(what: str, items: Sequence[Any]) -> dict[str, str]:
    """The hash of the items' texts and, if they hold more, the hash of that, as a run's facts."""
    digests = {f"{what}_sha256": digest_of(items)}
    fields = [_data.fields_of(prompt) for prompt in _prompts_in(items)]
    if any(fields):
        digests[f"{what}_fields_sha256"] = digest_of(fields)
    return digests


def may_read_differently(stored: Mapping[str, Any], source: Path, items: Sequence[Any]) -> bool:
    """Whether the release that wrote the `stored` config.toml may have read `source` otherwise.

    `items` are what `source` gives today. If the answer is no, another digest means other data.
    """
    format = stored.get("format", FORMAT)
    if format == FORMAT:
        return False
    if not _data.is_table(source):
        kept_licence = format == 1 or bool(stored.get("verbatim"))
        return kept_licence and _data.read_prose(source) != _data.read_text(source)
    if format <= 2 or removed_in_use(stored):
        return True
    if stored["run"]["command"] == "sft":  # Also the rows that are now left out for their weights.
        reader = _data.RowReader(stored.get("prompt_column"))
        items = _data.read_completions(
            source, reader, stored.get("completion_column"), learn_all=True
        )
    return not all(map(_is_plain, _prompts_in(items)))


def _is_plain(prompt: PromptLike) -> bool:
    """Whether it is one turn of text, from a row with no weight. Every release reads that alike."""
    first, *later = _data.turns_of(prompt)
    has_fields = bool(first.keys() - {"role", "content", "weight"} or _data.options_of(prompt))
    has_weight = any(map(_data.is_row_weight, _data.columns_of(prompt)))
    return not (later or has_fields or has_weight)
