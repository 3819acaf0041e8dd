"""The loss of a batch, as a sum over micro-batches."""

import functools
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import importance_weights, masked_kl, masked_reduce
from rlhf_ext._lm import Episodes
from rlhf_ext._runs import Pass, Ranks
from rlhf_ext.train._metrics import mean_of
from rlhf_ext.train._models import Models
from rlhf_ext.train._objectives import OBJECTIVES
from rlhf_ext.train._rollout import Rollout

_MOST_WEIGHT = 2.0  # Of a token that another sampler found less likely than the policy does.


class BatchLoss:
    """Each term is divided by the whole batch's size, so micro-batches and ranks add up."""

    def __init__(self, models: Models, old: Rollout, beta: float, ranks: Ranks) -> None:
        self.models, self.old, self.beta, self._ranks = models, old, beta, ranks
        sizes = ranks.sums(episodes=old.mask.any(-1).sum().item(), tokens=old.mask.sum().item())
        self.episodes, self._tokens = int(sizes["episodes"]), max(int(sizes["tokens"]), 1)
        self._advantages = models.estimator.begin_update(old)
        self._old_logprobs = old.logprobs.clone()  # What the ratio is taken against.
        self._weights = None
        if not torch.equal(old.logprobs, old._sampler_logprobs):
            given = old.logprobs, old._sampler_logprobs, old.mask
            self._weights = importance_weights(*given, max_ratio=_MOST_WEIGHT)[0]

    def passes(self, last_epoch: bool) -> list[Pass]:
        """A pass for each micro-batch."""
        if not self.old.stops:
            return [self._of_nothing]
        parts = self.old._episodes.split(self.models.config.micro_batch_size)
        return [functools.partial(self._of, at, part, last_epoch) for at, part in parts]

    def sampler_gap(self) -> float:
        """The rms difference between the sampler's log-probs and the first epoch's."""
        gaps = (self._old_logprobs - self.old._sampler_logprobs).square()
        return mean_of(self.old.mask, self._ranks, gaps) ** 0.5

    def _ref_logprobs(self, at: Any) -> Tensor:
        """The reference's log-probs for the micro-batch `at`.

        Where the reference itself was sampled from, these are the first epoch's own, so that the
        KL and its gradient start at exactly 0.
        """
        given = self.old._ref_logprobs[at]
        is_reference = (given == self.old.logprobs[at]).all(-1, keepdim=True)
        return self._old_logprobs[at].where(is_reference, given)

    def _of_nothing(self) -> tuple[Tensor, dict[str, Tensor]]:
        """A rank with no responses still runs the model, as the others wait for it."""
        token, seen = self.old.tokens.new_zeros(1, 1), self.old.mask.new_ones(1, 1)
        new = self.models.policy.forward(Episodes(token, seen, token, seen, ~seen))
        critic = self.models.critic if self.models.config.critic == "paper" else None
        return new.logprobs.sum() + (0 * critic(new.hidden).sum() if critic else 0), {}

    def _of(self, at: Any, part: Episodes, last_epoch: bool) -> tuple[Tensor, dict[str, Tensor]]:
        models, config, old = self.models, self.models.config, self.old
        new = models.policy.forward(part, with_entropy=config.entropy_weight > 0)
        # Under the weights that sampled, any difference from the rollout's log-probs is rounding.
        is_fresh = (old._adam_steps[at[0]] == models.adam.steps)[:, None]
        self._old_logprobs[at] = (
            new.logprobs.detach().float().where(is_fresh, self._old_logprobs[at])
        )
        per_token: dict[str, Any] = {"mask": part.mask, "normalizer": self._tokens}
        per_response = {"reduction": "seq_mean_token_mean", "normalizer": max(self.episodes, 1)}
        objective, clip = OBJECTIVES[config.objective], config.clip or 0
        over: dict[str, Any] = per_token | (per_response if objective.by_response else {})

        policy_loss = objective.with_clip(
            clip, clip if config.clip_high is None else config.clip_high
        )
        weights = None if self._weights is None else self._weights[at]
        given = new.logprobs, self._old_logprobs[at], self._advantages[at]
        loss, stats = policy_loss(*given, weights=weights, **over)
        critic_loss, metrics = models.estimator.loss(new.hidden, old, at, last_epoch, **per_token)
        metrics = {"policy_loss": loss, **metrics}
        if models.estimator.kl_in_loss and self.beta:
            loss = loss + self.beta * masked_kl(new.logprobs, self._ref_logprobs(at), **over)
        if critic_loss is not None:
            loss = loss + critic_loss
        if new.entropy is not None:
            loss = loss - config.entropy_weight * masked_reduce(new.entropy, **per_token)
        share = stats["tokens"] / self._tokens
        return loss, metrics | {key: stats[key] * share for key in ("clip_fraction", "approx_kl")}
