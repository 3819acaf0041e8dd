"""How many labels are due by each step, and when the reward model is trained again."""

import math
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Schedule:
    initial: int
    total: int
    steps: int
    lookahead: int
    retrainings: int

    def _progress(self, step: int) -> Fraction:
        """Exact, so that no label or retraining comes a step early or late."""
        return 1 - (1 - Fraction(min(step, self.steps), self.steps)) ** 2

    def due(self, step: int) -> int:
        """l(n), after `step` steps."""
        return self.initial + math.ceil((self.total - self.initial) * self._progress(step))

    def to_request(self, step: int) -> int:
        return min(self.due(step) + self.lookahead, self.total)

    def round(self, step: int) -> int:
        """How many retrainings are due. They split the growth of l(n) into equal parts."""
        if self.initial == self.total:
            return 0
        return min(math.floor(self._progress(step) * (self.retrainings + 1)), self.retrainings)
