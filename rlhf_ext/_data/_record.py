"""The record of a prompt, and the functions that take it or a plain text alike."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rlhf_ext._data._conversations import Turn, transcript, turn


@dataclass(frozen=True)
class Prompt:
    """A conversation with the rest of its row. A reply that is given as messages is one too."""

    turns: Sequence[Turn]  # What the model gets.
    given: str | list[Turn] | None = None  # What a reward function gets, if not the `text`.
    as_messages: bool = False  # Whether the user gave it as messages.
    options: Mapping[str, Any] = field(default_factory=dict)  # The template's, such as `tools`.
    columns: Mapping[str, Any] = field(default_factory=dict)  # The row's other cells, by name.
    place: str = ""  # Where the row is in its file, for messages.
    unread: Sequence[str] = ()  # Columns that seem part of the prompt, and are not in it.
    unused: Sequence[str] = ()  # Columns that only a reward could use.
    share_left: float | None = None  # For a book's passage: the share of the book from it on.
    task: str = ""  # The cells from which an environment sets up its episode, as JSON.

    @functools.cached_property
    def text(self) -> str:
        """The conversation as people read it."""
        return transcript(self.turns)


PromptLike = str | Prompt  # A plain text is one turn, with no row.
AnyPrompt = TypeVar("AnyPrompt", bound=PromptLike)


class RolloutPrompt(str):
    """An entry of the public `Rollout.prompts`: a prompt's text, which `rollout` takes back whole.

    Only `as_prompts` reads `whole`.
    """

    whole: PromptLike


def for_rollout(prompt: PromptLike, seen: PromptLike) -> str:
    """The prompt as an entry of `Rollout.prompts`. `seen` also has what an environment added."""
    if isinstance(seen, str):
        return seen
    entry = RolloutPrompt(seen.text)
    entry.whole = prompt
    return entry


def text_of(prompt: PromptLike) -> str:
    return prompt.text if isinstance(prompt, Prompt) else prompt


def turns_of(prompt: PromptLike, role: str = "user") -> list[Turn]:
    """A prompt or a reply as a conversation. A plain text is one turn of that role."""
    return list(prompt.turns) if isinstance(prompt, Prompt) else [turn(role, prompt)]


def options_of(prompt: PromptLike) -> Mapping[str, Any]:
    return prompt.options if isinstance(prompt, Prompt) else {}


def columns_of(prompt: PromptLike) -> Mapping[str, Any]:
    return prompt.columns if isinstance(prompt, Prompt) else {}


def fields_of(prompt: PromptLike) -> str:
    """All that a prompt or a reply holds beyond its text, as JSON. Blank if there is nothing."""
    fields = [
        {k: x for k, x in one.items() if k not in ("role", "content")} for one in turns_of(prompt)
    ]
    found = [options_of(prompt), *fields]
    return json.dumps(found, default=str) if any(found) else ""


def place_of(prompt: PromptLike, index: int | None = None) -> str:
    """Names a prompt in a message: by its row, or else by its index and its first words."""
    if isinstance(prompt, Prompt) and prompt.place:
        return prompt.place
    name = "the prompt" if index is None else f"prompt {index}"
    return f"{name} ({text_of(prompt)[:40]!r})"


def distinct(prompts: Iterable[AnyPrompt]) -> list[AnyPrompt]:
    """The first prompt with each text, in order."""
    first: dict[str, AnyPrompt] = {}
    for prompt in prompts:
        first.setdefault(text_of(prompt), prompt)
    return list(first.values())
