"""Labels, and their conversion to the comparisons that a reward model trains on."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

KINDS = ("mock", "function", "person")


@dataclass(frozen=True)
class Label:
    """One labeler's choice of the best response to a prompt."""

    prompt: str
    responses: tuple[str, ...]
    best: int | None  # None for a tie.
    kind: str = "unknown"  # Or one of KINDS.


@dataclass(frozen=True)
class Comparison:
    """A training example: a prompt, distinct responses, and each one's share of the votes."""

    prompt: str
    responses: tuple[str, ...]
    votes: tuple[float, ...]


def comparisons_of(labels: Sequence[Label]) -> tuple[list[Comparison], dict[str, object]]:
    """Turns labels into comparisons. Also returns counts of what was left out or merged.

    A tie is left out. Identical responses count as one, and a label with nothing else is left out.
    Labels on the same responses to the same prompt share the weight of one.
    """
    votes: dict[tuple[str, tuple[str, ...]], collections.Counter[str]] = {}
    counts = dict.fromkeys(("ties", "identical", "partly_identical", "repeats"), 0)
    for label in labels:
        distinct = tuple(sorted(set(label.responses)))
        if label.best is None or len(distinct) == 1:
            counts["ties" if label.best is None else "identical"] += 1
            continue
        counts["partly_identical"] += len(distinct) < len(label.responses)
        counts["repeats"] += (label.prompt, distinct) in votes
        cast = votes.setdefault((label.prompt, distinct), collections.Counter())
        cast[label.responses[label.best]] += 1
    comparisons = [
        Comparison(prompt, responses, tuple(cast[text] / cast.total() for text in responses))
        for (prompt, responses), cast in votes.items()
    ]
    kinds = dict(collections.Counter(label.kind for label in labels))
    return comparisons, {"labels": len(labels), "kinds": kinds, **counts}
