"""Advantages with no critic, from the scores of the other responses to the same prompt."""

import collections
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from rlhf_ext import group_advantages
from rlhf_ext._lm import is_rounding
from rlhf_ext.train._estimators._base import Estimator
from rlhf_ext.train._metrics import means_of
from rlhf_ext.train._rollout import Rollout


class _ByGroup(Estimator):
    """Gives every token its response's advantage and return."""

    smallest_group = 2
    options: ClassVar[dict[str, Any]]  # Of `group_advantages`.

    def estimate(self, rollout: Rollout, unpaid: Tensor) -> Rollout:
        rewards, mask, groups = rollout._masked_rewards, rollout.mask, rollout._groups
        totals, counted = rewards.sum(-1), mask.any(-1)
        # Dividing by the group's deviation would scale a difference of rounding up to a real one.
        ties = _ties(groups[counted], totals[counted], rewards.abs().sum(-1)[counted])
        differs = counted.new_tensor([not ties.get(group, True) for group in groups.tolist()])
        advantages = group_advantages(totals, groups, counted & differs, **self.options)
        return replace(
            rollout, advantages=advantages[:, None] * mask, returns=totals[:, None] * mask
        )

    def metrics(self, rollout: Rollout) -> dict[str, float]:
        judged = ~rollout.scores.isnan()
        scores = rollout.scores[judged]
        ties = _ties(rollout._groups[judged], scores, scores.abs())
        return means_of(({"tied_groups": is_tied} for is_tied in ties.values()), self.ranks)


def _ties(groups: Tensor, totals: Tensor, sizes: Tensor) -> dict[int, bool]:
    """For each group, whether its totals are equal up to the rounding of terms of those sizes."""
    members, largest = collections.defaultdict(list), collections.defaultdict[int, float](float)
    for group, total, size in zip(groups.tolist(), totals.tolist(), sizes.tolist(), strict=True):
        members[group].append(total)
        largest[group] = max(largest[group], size)
    return {group: is_rounding(max(x) - min(x), largest[group]) for group, x in members.items()}


class GRPO(_ByGroup):
    """The score less the group's mean, over its standard deviation (Shao et al. 2024)."""

    kl_in_loss = True
    options: ClassVar = {"baseline": "mean", "scale": "group"}


class RLOO(_ByGroup):
    """The return less the mean of the group's others (Ahmadian et al. 2024)."""

    options: ClassVar = {"baseline": "leave_one_out", "scale": "none"}
