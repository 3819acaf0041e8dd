"""A response in every form in which a reward may ask for it."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlhf_ext._data import Turn, turn
from rlhf_ext._lm.text._codec import TextCodec


class Outcome(NamedTuple):
    """What an episode of several turns came to."""

    environment: Any  # None if the episode had only tools.
    score: Any  # What the environment's `get_reward` returned.
    turns: int
    tool_calls: int | None  # None if it had no tools.
    failed_calls: int


class Completion(NamedTuple):
    """A response as text, as messages and as the ids that were sampled."""

    text: str
    messages: list[Turn]
    ids: list[int] | None  # None if only the text was stored. Tokenising it may give other ids.
    outcome: Outcome | None = None

    @classmethod
    def stored(cls, text: str) -> "Completion":
        """A response that was kept as text, for a classifier, which reads nothing else."""
        return cls(text, [turn("assistant", text)], None)


def completion_of(
    codec: TextCodec, prompt: list[int], ids: list[int], written: Sequence[bool]
) -> Completion:
    """Decodes a response. `written` says which of its tokens the policy wrote.

    Each stretch of those is a message of the assistant's, and each stretch of others a tool's.
    """
    (text,) = codec.continuations([prompt], [ids])
    if all(written):
        return Completion(text, [turn("assistant", text)], ids)
    messages, start = [], 0
    for is_written, stretch in itertools.groupby(written):
        end = start + len(list(stretch))
        (content,) = codec.continuations([prompt + ids[:start]], [ids[start:end]])
        messages.append(turn("assistant" if is_written else "tool", content))
        start = end
    return Completion(text, messages, ids)
