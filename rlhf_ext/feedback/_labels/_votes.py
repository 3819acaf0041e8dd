"""Win rates, their confidence interval, and agreement between labelers."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence

from rlhf_ext.feedback._labels._store import Answer

_Z = statistics.NormalDist().inv_cdf(0.975)


def _by_query(answers: Iterable[Answer]) -> list[list[Answer]]:
    return [list(some) for _, some in itertools.groupby(answers, lambda answer: answer.query.id)]


def wins(answers: Iterable[Answer]) -> list[tuple[str, float]]:
    """Returns (prompt, outcome) for each query that shows both models.

    The outcome is 1 if the majority chose the policy. A text that both wrote is half a vote, and an
    even vote is half a win.
    """

    def vote(answer: Answer) -> float:
        query = answer.query
        pairs = zip(query.responses, query.sources, strict=True)
        authors = {source for text, source in pairs if text == query.responses[answer.best]}
        return ("policy" in authors) / len(authors)

    groups = (some for some in _by_query(answers) if len(set(some[0].query.sources)) > 1)
    shares = ((some[0].query.prompt, statistics.fmean(map(vote, some))) for some in groups)
    return [(prompt, 0.5 if share == 0.5 else float(share > 0.5)) for prompt, share in shares]


def interval(outcomes: Sequence[tuple[str, float]]) -> tuple[float, float, float]:
    """Returns the win rate, and the ends of Wilson's 95% interval for it.

    The interval is widened as far as outcomes for the same prompt are correlated.
    """
    rate = statistics.fmean(won for _, won in outcomes)
    excess: dict[str, float] = collections.defaultdict(float)
    for prompt, won in outcomes:
        excess[prompt] += won - rate
    independent = len(outcomes) * rate * (1 - rate)
    clustered = sum(x * x for x in excess.values())
    count = len(outcomes) / max(clustered / independent, 1) if independent else len(excess)
    centre = rate + _Z**2 / (2 * count)
    half = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    low, high = (x / (1 + _Z**2 / count) for x in (centre - half, centre + half))
    return rate, max(low, 0), min(high, 1)


def agreement(answers: Iterable[Answer]) -> tuple[float | None, int]:
    """Measures how often two answers to the same query chose the same text.

    Returns that share of the pairs, and the number of queries with several answers.
    """
    repeated = [
        [a.query.responses[a.best] for a in some] for some in _by_query(answers) if some[1:]
    ]
    same = [a == b for texts in repeated for a, b in itertools.combinations(texts, 2)]
    return statistics.fmean(same) if same else None, len(repeated)
