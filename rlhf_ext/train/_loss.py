"""The loss of a batch, as a sum over micro-batches."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rlhf_ext import masked_kl, masked_reduce
from rlhf_ext._lm import Episodes
from rlhf_ext._runs import Pass
from rlhf_ext.train._models import Models
from rlhf_ext.train._objectives import OBJECTIVES
from rlhf_ext.train._rollout import Rollout


@dataclass(frozen=True)
class BatchLoss:
    """Each term is divided by the whole batch's size, so micro-batches and ranks add up."""

    models: Models
    old: Rollout
    advantages: Tensor
    beta: float
    episodes: int  # Over all ranks, as `tokens` is.
    tokens: int
    old_logprobs: Tensor  # What the ratio is taken against.

    def passes(self, last_epoch: bool) -> list[Pass]:
        """A pass for each micro-batch."""
        parts = self.old._sample.episodes.split(self.models.config.micro_batch_size)
        return [functools.partial(self._of, at, part, last_epoch) for at, part in parts]

    def _of(self, at: Any, part: Episodes, last_epoch: bool) -> tuple[Tensor, dict[str, Tensor]]:
        models, config, old = self.models, self.models.config, self.old
        new = models.policy.forward(part, with_entropy=config.entropy_weight > 0)
        if models.adam.steps == old._adam_steps:
            # The weights are still the sampler's, so any difference from its log-probs is rounding.
            self.old_logprobs[at] = new.logprobs.detach().float()
        per_token: dict[str, Any] = {"mask": part.mask, "normalizer": self.tokens}
        per_response = {"reduction": "seq_mean_token_mean", "normalizer": self.episodes}
        objective = OBJECTIVES[config.objective]
        over: dict[str, Any] = per_token | (per_response if objective.by_response else {})

        loss, stats = objective.with_clip(config.clip or 0)(
            new.logprobs, self.old_logprobs[at], self.advantages[at], **over
        )
        critic_loss, metrics = models.estimator.loss(new.hidden, old, at, last_epoch, **per_token)
        metrics = {"policy_loss": loss, **metrics}
        if models.estimator.kl_in_loss and self.beta:
            loss = loss + self.beta * masked_kl(new.logprobs, old._ref_logprobs[at], **over)
        if critic_loss is not None:
            loss = loss + critic_loss
        if new.entropy is not None:
            loss = loss - config.entropy_weight * masked_reduce(new.entropy, **per_token)
        share = stats["tokens"] / self.tokens
        return loss, metrics | {key: stats[key] * share for key in ("clip_fraction", "approx_kl")}
