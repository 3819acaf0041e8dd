"""Advantages with no critic, from the scores of the other responses to the same prompt."""

import collections
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from rlhf_ext import group_advantages
from rlhf_ext.train._estimators._base import Estimator
from rlhf_ext.train._metrics import means_of
from rlhf_ext.train._rollout import Rollout


class _ByGroup(Estimator):
    """Gives every token its response's advantage and return."""

    smallest_group = 2
    options: ClassVar[dict[str, Any]]  # Of `group_advantages`.

    def estimate(self, rollout: Rollout, unpaid: Tensor) -> Rollout:
        totals, mask = rollout.rewards.sum(-1), rollout.mask
        advantages = group_advantages(totals, rollout._groups, mask.any(-1), **self.options)
        return replace(
            rollout, advantages=advantages[:, None] * mask, returns=totals[:, None] * mask
        )

    def metrics(self, rollout: Rollout) -> dict[str, float]:
        judged = ~rollout.scores.isnan()
        groups = collections.defaultdict(set)
        for group, score in zip(
            *(x[judged].tolist() for x in (rollout._groups, rollout.scores)), strict=True
        ):
            groups[group].add(score)
        return means_of(({"tied_groups": len(x) == 1} for x in groups.values()), self.ranks)


class GRPO(_ByGroup):
    """The score less the group's mean, over its standard deviation (Shao et al. 2024)."""

    kl_in_loss = True
    options: ClassVar = {"baseline": "mean", "scale": "group"}


class RLOO(_ByGroup):
    """The return less the mean of the group's others (Ahmadian et al. 2024)."""

    options: ClassVar = {"baseline": "leave_one_out", "scale": "none"}
