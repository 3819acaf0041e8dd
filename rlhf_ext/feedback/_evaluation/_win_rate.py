"""How often the model under test wins: by a labeler's picks, or by a reward's scores."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlhf_ext._lm import Completion, is_rounding
from rlhf_ext.feedback._labels import Answer, Query, agreement, interval, wins


def _outcome(new: float, old: float) -> float:
    """1 if `new` is the higher score, 0 if `old` is, and a half for a tie."""
    return 0.5 if is_rounding(new - old, max(abs(new), abs(old))) else float(new > old)


class ScoredQuery(NamedTuple):
    """A query with the score of each response, in its order. NaN says that it was not judged."""

    query: Query
    completions: list[Completion]
    scores: list[float]

    def _finalists(self) -> list[int]:
        """The places of the policy's best response and the reference's. Empty if either has none.

        Each picks from equally many judged responses, as the best of two beats one by chance.
        """
        judged = [at for at, score in enumerate(self.scores) if not math.isnan(score)]
        sides = [
            [at for at in judged if self.query.sources[at] == source]
            for source in ("policy", "reference")
        ]
        count = min(map(len, sides))
        return [max(side[:count], key=self.scores.__getitem__) for side in sides] if count else []

    def outcome(self) -> float | None:
        """1 if the policy wins, 0 if it loses and a half for a tie. None if it was not judged."""
        if not (finalists := self._finalists()):
            return None
        new, old = finalists
        if self.completions[new] == self.completions[old]:
            return 0.5
        return _outcome(self.scores[new], self.scores[old])

    def pick(self) -> int | None:
        """The place of the response that won, or None if none did."""
        if (outcome := self.outcome()) in (None, 0.5):
            return None
        return self._finalists()[0 if outcome else 1]


def win_rate(answers: Sequence[Answer], labeler: str) -> dict[str, Any]:
    """How often a labeler picked the policy, with a 95% interval."""
    queries = list({answer.query.id: answer.query for answer in answers}.values())
    return _figures(wins(answers), queries) | {
        "unjudged": 0,  # A query that is skipped is replaced.
        "labeler": labeler,
        "kinds": sorted({answer.kind for answer in answers}),
        "agreement": agreement(answers)[0],
    }


def win_rate_by_scores(scored: Sequence[ScoredQuery], labeler: str, kind: str) -> dict[str, Any]:
    """The same, for a reward or a classifier. Queries that it did not judge are left out."""
    judged = [(one.query, won) for one in scored if (won := one.outcome()) is not None]
    outcomes = [(query.prompt, won) for query, won in judged]
    return _figures(outcomes, [query for query, _ in judged]) | {
        "unjudged": len(scored) - len(judged),
        "labeler": labeler,
        "kinds": [kind],
        "agreement": None,
    }


def _figures(outcomes: Sequence[tuple[str, float]], queries: Sequence[Query]) -> dict[str, Any]:
    rate, low, high = interval(outcomes) if outcomes else (None, None, None)
    by_length = [_outcome(_longest(one, "policy"), _longest(one, "reference")) for one in queries]
    return {
        "rate": rate,
        "low": low,
        "high": high,
        "rate_by_length": statistics.fmean(by_length) if by_length else None,
        "queries": len(outcomes),
    }


def _longest(query: Query, source: str) -> int:
    pairs = zip(query.responses, query.sources, strict=True)
    return max(len(text) for text, author in pairs if author == source)
