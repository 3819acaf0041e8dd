"""Advantages by GAE, from a critic that learns by gradient steps or by ridge regression."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import gae, value_loss, whiten
from rlhf_ext._lm import is_rounding
from rlhf_ext._runs import Ranks
from rlhf_ext.train._estimators._base import Estimator
from rlhf_ext.train._estimators._critic import Ridge
from rlhf_ext.train._metrics import mean_of, variance_of
from rlhf_ext.train._rollout import Rollout

Loss = tuple[Tensor | None, dict[str, Tensor]]


class GAE(Estimator):
    """Generalised advantage estimation, whitened. Subclasses differ in how the critic learns."""

    has_critic = True

    @classmethod
    def of(cls, config: Any, ranks: Ranks, critic: Any) -> Estimator:
        return (RidgeGAE if config.critic == "ridge" else PaperGAE)(config, ranks, critic)

    def _whitened(self, x: Tensor, source: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
        """Whitens `x`, unless all its spread is the rounding of `source`, which it came from."""
        spread = math.sqrt(variance_of(mask, self.ranks, x))
        if is_rounding(spread, mean_of(mask, self.ranks, source.abs())):
            return x if keep_mean else torch.zeros_like(x)
        return whiten(x, mask, keep_mean=keep_mean, correction=0, process_group=self.ranks.group)

    def estimate(self, rollout: Rollout, unpaid: Tensor) -> Rollout:
        if self.config.whiten_rewards:
            rewards = self._whitened(rollout.rewards, rollout.rewards, rollout.mask, keep_mean=True)
            rollout = replace(rollout, rewards=rewards)
        return self._from_critic(rollout, unpaid)

    def _from_critic(self, rollout: Rollout, unpaid: Tensor) -> Rollout:
        """`from_values`, with the care that this critic's values need."""
        return self.from_values(rollout, unpaid)

    def from_values(self, rollout: Rollout, unpaid: Tensor) -> Rollout:
        options = {"gamma": self.config.gamma, "lam": self.config.lam}
        options |= {"truncated": unpaid, "bootstrap_values": rollout.final_values}
        advantages, returns = gae(rollout.rewards, rollout.values, rollout.mask, **options)
        return replace(rollout, advantages=advantages, returns=returns)

    def _misleads(self, rollout: Rollout, unpaid: Tensor) -> bool:
        """Whether cut-off responses are paid a value that is off by enough to bias the length."""
        ranks, mask = self.ranks, rollout.mask
        counts = ranks.sums(unpaid=unpaid.sum().item(), episodes=len(unpaid))
        if not counts["unpaid"]:
            return False
        level, spread = (f(mask, ranks, rollout.returns) for f in (mean_of, variance_of))
        noise = math.sqrt(spread) * max(0.5, 3 / math.sqrt(counts["episodes"]))
        return abs(level - mean_of(mask, ranks, rollout.values)) > max(noise, abs(level) / 4)

    def metrics(self, rollout: Rollout) -> dict[str, float]:
        over, values, returns = (rollout.mask, self.ranks), rollout.values, rollout.returns
        unexplained, whole = variance_of(*over, returns - values), variance_of(*over, returns)
        return {
            "explained_variance": 1 - unexplained / whole if whole else 0.0,
            "mean_value": mean_of(*over, values),
            "mean_return": mean_of(*over, returns),
        }

    def begin_update(self, rollout: Rollout) -> Tensor:
        return self._whitened(rollout.advantages, rollout.returns, rollout.mask)


class PaperGAE(GAE):
    """The critic takes gradient steps with the policy, as in Ziegler et al. 2019."""

    def _from_critic(self, rollout: Rollout, unpaid: Tensor) -> Rollout:
        if self._misleads(estimate := self.from_values(rollout, unpaid), unpaid):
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

    def _from_critic(self, rollout: Rollout, unpaid: Tensor) -> Rollout:
        mask, estimate = rollout.mask, self.from_values

        def shifted(kept: float, level: float) -> Rollout:
            values, final = (kept * x + level for x in (rollout.values, rollout.final_values))
            return replace(rollout, values=torch.where(mask, values, 0), final_values=final)

        if not self.ridge.is_fitted:  # The best guess is the paid responses' mean return.
            rows = ~unpaid & mask.any(-1)
            paid = self.ranks.sums(
                total=rollout._masked_rewards[rows].sum().item(), count=rows.sum().item()
            )
            rollout = shifted(0, paid["total"] / max(paid["count"], 1))
        if not self._misleads(first := estimate(rollout, unpaid), unpaid):
            return first
        # The rewards have moved since the fit. Advantages are linear in the values' level, so find
        # the level at which their mean is 0.
        unit = estimate(replace(shifted(0, 1), rewards=0 * rollout.rewards), unpaid)
        rate = mean_of(mask, self.ranks, unit.advantages)
        shift = mean_of(mask, self.ranks, first.advantages) / -rate if rate else 0
        return estimate(shifted(1, shift), unpaid)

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
        if episodes:
            self.ridge.fit(episodes)
