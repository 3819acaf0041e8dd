"""How many labels are due by each step, and when the reward model is trained again."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from rlhf_ext._errors import UserValueError
from rlhf_ext._settings import MOST_ROWS, SUMMARY_PRESETS, Settings, group, setting
from rlhf_ext.feedback import _reward
from rlhf_ext.feedback._labelers import PRESET_INSTRUCTIONS, LabelerSettings


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(Settings):
    """Collecting labels."""

    labeling: LabelerSettings = group()
    total_labels: int = setting(
        1000, "the number of queries to have labelled in all", ge=2, le=100 * MOST_ROWS
    )
    initial_labels: int | None = setting(
        None, "the number of queries to have labelled before the first step (default: half)", ge=2
    )
    label_lookahead: int = setting(
        100, "the number of queries that are asked before they are due", ge=0, may_change=True
    )
    retrainings: int = setting(
        2, "the number of times that the reward model is trained again", ge=0
    )
    validation_share: float = setting(
        0.1, "the share of queries that compare the policy with the starting model", ge=0, le=1
    )
    repeat_share: float = setting(
        0.05,
        "the share of queries that are answered five times, to measure agreement",
        ge=0,
        le=1,
    )
    training: _reward.RewardSettings = group(prefix="reward_")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.initial_labels or 0) > self.total_labels:
            raise UserValueError(
                f"initial_labels must be at most total_labels, {self.total_labels}, "
                f"got {self.initial_labels}"
            )


def preset_values(preset: str) -> dict[str, Any]:
    """The paper's online settings for that task, by their flat names."""
    return {
        "total_labels": 60_000 if preset in SUMMARY_PRESETS else 5000,
        "instructions": PRESET_INSTRUCTIONS[preset],
        "label_lookahead": 1000,
        "retrainings": 19,
        "reward_batch_size": _reward.preset_batch_size(preset),
    }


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
