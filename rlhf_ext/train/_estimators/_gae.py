"""Advantages by GAE, from a critic that learns by gradient steps or by ridge regression."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import gae, value_loss, whiten
from rlhf_ext._lm import Sample
from rlhf_ext._runs import Ranks
from rlhf_ext.train._estimators._base import Estimate, Estimator
from rlhf_ext.train._estimators._critic import Ridge
from rlhf_ext.train._rollout import Rollout, mean_of, variance_of

Loss = tuple[Tensor | None, dict[str, Tensor]]


class GAE(Estimator):
    """Generalised advantage estimation, whitened. Subclasses differ in how the critic learns."""

    has_critic = True

    @classmethod
    def of(cls, config: Any, ranks: Ranks, critic: Any) -> Estimator:
        return (RidgeGAE if config.critic == "ridge" else PaperGAE)(config, ranks, critic)

    def _whitened(self, x: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
        return whiten(x, mask, keep_mean=keep_mean, correction=0, process_group=self.ranks.group)

    def estimate(self, rewards: Tensor, sample: Sample, unpaid: Tensor, group: int) -> Estimate:
        if self.config.whiten_rewards:
            rewards = self._whitened(rewards, sample.episodes.mask, keep_mean=True)
        return self._from_values(rewards, sample, unpaid)

    def _from_values(self, rewards: Tensor, sample: Sample, unpaid: Tensor) -> Estimate:
        options = {"gamma": self.config.gamma, "lam": self.config.lam}
        options |= {"truncated": unpaid, "bootstrap_values": sample.final_values}
        return Estimate(
            rewards, sample, *gae(rewards, sample.values, sample.episodes.mask, **options)
        )

    def _misleads(self, estimate: Estimate, unpaid: Tensor) -> bool:
        """Whether cut-off responses are paid a value that is off by enough to bias the length."""
        ranks, mask = self.ranks, estimate.sample.episodes.mask
        counts = ranks.sums(unpaid=unpaid.sum().item(), episodes=len(unpaid))
        if not counts["unpaid"]:
            return False
        level, spread = (f(mask, ranks, estimate.returns) for f in (mean_of, variance_of))
        noise = math.sqrt(spread) * max(0.5, 3 / math.sqrt(counts["episodes"]))
        return abs(level - mean_of(mask, ranks, estimate.sample.values)) > max(
            noise, abs(level) / 4
        )

    def metrics(self, rollout: Rollout) -> dict[str, float]:
        over, values, returns = (rollout.mask, self.ranks), rollout.values, rollout.returns
        unexplained, whole = variance_of(*over, returns - values), variance_of(*over, returns)
        return {
            "explained_variance": 1 - unexplained / whole if whole else 0.0,
            "mean_value": mean_of(*over, values),
            "mean_return": mean_of(*over, returns),
        }

    def begin_update(self, rollout: Rollout) -> Tensor:
        return self._whitened(rollout.advantages, rollout.mask)


class PaperGAE(GAE):
    """The critic takes gradient steps with the policy, as in Ziegler et al. 2019."""

    def _from_values(self, rewards: Tensor, sample: Sample, unpaid: Tensor) -> Estimate:
        if self._misleads(estimate := super()._from_values(rewards, sample, unpaid), unpaid):
            warnings.warn(  # With no figures in it, Python shows it only once.
                "The critic is far off: compare the metrics mean_value and mean_return. Cut-off "
                "responses are paid its value, so the policy will learn to change their length. "
                'Use critic="ridge", a lower learning_rate or cut_off="score".',
                stacklevel=1,
            )
        return estimate

    def loss(
        self, hidden: Tensor, old: Rollout, at: Any, last_epoch: bool, **reduction: Any
    ) -> Loss:
        values, clip = self.critic(hidden), self.config.value_clip
        loss, _ = value_loss(values, old.values[at], old.returns[at], clip=clip, **reduction)
        return self.config.value_weight * loss, {"value_loss": loss}


class RidgeGAE(GAE):
    """The critic is fitted after each step, to the hidden states of its last epoch."""

    def __init__(self, config: Any, ranks: Ranks, critic: Any) -> None:
        super().__init__(config, ranks, critic)
        self.ridge = Ridge(critic, ranks)

    @property
    def state(self) -> Mapping[str, Tensor]:
        return self.ridge.state

    def _from_values(self, rewards: Tensor, sample: Sample, unpaid: Tensor) -> Estimate:
        mask, estimate = sample.episodes.mask, super()._from_values

        def shifted(kept: float, level: float) -> Sample:
            values, final = (kept * x + level for x in (sample.values, sample.final_values))
            return dataclasses.replace(
                sample, values=torch.where(mask, values, 0), final_values=final
            )

        if not self.ridge.is_fitted:  # The best guess is the paid responses' mean return.
            paid = self.ranks.sums(
                total=rewards[~unpaid].sum().item(), count=(~unpaid).sum().item()
            )
            sample = shifted(0, paid["total"] / max(paid["count"], 1))
        if not self._misleads(first := estimate(rewards, sample, unpaid), unpaid):
            return first
        # The rewards have moved since the fit. Advantages are linear in the values' level, so find
        # the level at which their mean is 0.
        rate = mean_of(mask, self.ranks, estimate(0 * rewards, shifted(0, 1), unpaid).advantages)
        shift = mean_of(mask, self.ranks, first.advantages) / -rate if rate else 0
        return estimate(rewards, shifted(1, shift), unpaid)

    def begin_update(self, rollout: Rollout) -> Tensor:
        self.ridge.forget_batch()
        return super().begin_update(rollout)

    def loss(
        self, hidden: Tensor, old: Rollout, at: Any, last_epoch: bool, **reduction: Any
    ) -> Loss:
        values, returns = old.values[at], old.returns[at]  # From before it has seen this batch.
        if last_epoch:
            self.ridge.observe(id(at), hidden, returns, reduction["mask"])
        return None, {"value_loss": value_loss(values, values, returns, **reduction)[0]}

    def end_update(self, episodes: int) -> None:
        self.ridge.fit(episodes)
