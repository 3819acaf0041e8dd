"""How many labels are due by each step, and when the reward model is trained again."""

import math
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Schedule:
    """The number of labels l(n) due after n steps: from `initial` to `total`, fastest at first."""

    initial: int
    total: int
    steps: int
    lookahead: int
    retrainings: int

    def _progress(self, step: int) -> Fraction:
        """The share of the growth from `initial` to `total` that is due after `step` steps.

        It is an exact fraction, so that no label or retraining comes a step early or late.
        """
        return 1 - (1 - Fraction(min(step, self.steps), self.steps)) ** 2

    def due(self, step: int) -> int:
        """The number of labels that are due after `step` steps: l(n)."""
        return self.initial + math.ceil((self.total - self.initial) * self._progress(step))

    def to_request(self, step: int) -> int:
        """The number of queries to have asked by then: those due, plus the lookahead."""
        return min(self.due(step) + self.lookahead, self.total)

    def round(self, step: int) -> int:
        """How many retrainings are due. They split the growth of l(n) into equal parts."""
        if self.initial == self.total:
            return 0
        return min(math.floor(self._progress(step) * (self.retrainings + 1)), self.retrainings)
