"""Advantages with no critic, from the scores of the other responses to the same prompt."""

from typing import Any, ClassVar

from torch import Tensor

from rlhf_ext import group_advantages
from rlhf_ext._lm import Sample
from rlhf_ext.train._estimators._base import Estimate, Estimator
from rlhf_ext.train._rollout import Rollout


class _ByGroup(Estimator):
    """Gives every token its response's advantage and return."""

    smallest_group = 2
    options: ClassVar[dict[str, Any]]  # Of `group_advantages`.

    def estimate(self, rewards: Tensor, sample: Sample, unpaid: Tensor, group: int) -> Estimate:
        totals, mask = rewards.sum(-1), sample.episodes.mask
        advantages = group_advantages(totals, group, **self.options)
        return Estimate(rewards, sample, advantages[:, None] * mask, totals[:, None] * mask)

    def metrics(self, rollout: Rollout) -> dict[str, float]:
        groups = rollout.scores.view(-1, rollout._group)
        tied = (groups == groups[:, :1]).all(-1).sum().item() * rollout._group
        sums = self.ranks.sums(tied=tied, episodes=len(rollout.scores))
        return {"tied_groups": sums["tied"] / sums["episodes"]}


class GRPO(_ByGroup):
    """The score less the group's mean, over its standard deviation (Shao et al. 2024)."""

    kl_in_loss = True
    options: ClassVar = {"baseline": "mean", "scale": "group"}


class RLOO(_ByGroup):
    """The return less the mean of the group's others (Ahmadian et al. 2024)."""

    options: ClassVar = {"baseline": "leave_one_out", "scale": "none"}
