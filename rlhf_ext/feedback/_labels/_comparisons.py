"""Labels, and their conversion to the comparisons that a reward model trains on."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_ext._data import PromptLike, fields_of, text_of

KINDS = ("mock", "function", "person")


@dataclass(frozen=True)
class Label:
    """One labeler's choice of the best response to a prompt."""

    prompt: PromptLike
    responses: tuple[PromptLike, ...]
    best: int | None  # None for a tie.
    kind: str = "unknown"  # Or one of KINDS.
    unscored: bool = False  # Whether it is left out, as a score of it is no number.


@dataclass(frozen=True)
class Comparison:
    """A training example: a prompt, distinct responses, and each one's share of the votes."""

    prompt: PromptLike
    responses: tuple[PromptLike, ...]
    votes: tuple[float, ...]


def _key(prompt: PromptLike) -> tuple[str, str]:
    """Texts that read alike may differ in their tools or their reasoning."""
    return text_of(prompt), fields_of(prompt)


def comparisons_of(labels: Sequence[Label]) -> tuple[list[Comparison], dict[str, object]]:
    """Turns labels into comparisons. Also returns counts of what was left out or merged.

    A tie is left out. Identical responses count as one, and a label with nothing else is left out.
    Labels on the same responses to the same prompt share the weight of one.
    """
    groups: dict[object, tuple[Label, list[PromptLike], collections.Counter[object]]] = {}
    counts = dict.fromkeys(("ties", "unscored", "identical", "partly_identical", "repeats"), 0)
    for label in labels:
        distinct = dict(sorted({_key(text): text for text in label.responses}.items()))
        if label.best is None or len(distinct) == 1:
            left_out = "ties" if label.best is None else "identical"
            counts["unscored" if label.unscored else left_out] += 1
            continue
        counts["partly_identical"] += len(distinct) < len(label.responses)
        counts["repeats"] += (key := (_key(label.prompt), *distinct)) in groups
        cast = groups.setdefault(key, (label, [*distinct.values()], collections.Counter()))[2]
        cast[_key(label.responses[label.best])] += 1
    comparisons = [
        Comparison(label.prompt, (*texts,), tuple(cast[_key(x)] / cast.total() for x in texts))
        for label, texts, cast in groups.values()
    ]
    kinds = dict(collections.Counter(label.kind for label in labels))
    return comparisons, {"labels": len(labels), "kinds": kinds, **counts}
