"""The loss of a batch, as a sum over micro-batches."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rlhf_ext import masked_kl, masked_reduce, value_loss
from rlhf_ext._lm import Episodes
from rlhf_ext._runs import Pass
from rlhf_ext.train._critic import Ridge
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

    def passes(
        self, parts: Iterable[tuple[Any, Episodes]], ridge: Ridge | None, as_sampled: bool
    ) -> list[Pass]:
        """A pass for each micro-batch. They show their hidden states to `ridge`, if any.

        `as_sampled` says that the weights are still the sampler's. Then the passes' own log-probs
        become the old ones, so that rounding in the sampler is not taken for a change of policy.
        """
        if ridge:
            ridge.forget_batch()
        return [functools.partial(self._of, at, part, ridge, as_sampled) for at, part in parts]

    def _of(
        self, at: Any, part: Episodes, ridge: Ridge | None, as_sampled: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        models, config, old = self.models, self.models.config, self.old
        new = models.policy.forward(part, with_entropy=config.entropy_weight > 0)
        if as_sampled:
            self.old_logprobs[at] = new.logprobs.detach().float()
        per_token: dict[str, Any] = {"mask": part.mask, "normalizer": self.tokens}
        per_response = {"reduction": "seq_mean_token_mean", "normalizer": self.episodes}
        objective = OBJECTIVES[config.objective]
        over: dict[str, Any] = per_token | (per_response if objective.by_response else {})

        loss, stats = objective.with_clip(config.clip or 0)(
            new.logprobs, self.old_logprobs[at], self.advantages[at], **over
        )
        metrics = {"policy_loss": loss}
        if config.advantage == "grpo" and self.beta:
            loss = loss + self.beta * masked_kl(new.logprobs, old._ref_logprobs[at], **over)
        if models.ridge:
            values = old.values[at]  # Before it has seen this batch.
            metrics["value_loss"], _ = value_loss(values, values, old.returns[at], **per_token)
        elif models.critic:
            values, clip = models.critic(new.hidden), config.value_clip
            metrics["value_loss"], _ = value_loss(
                values, old.values[at], old.returns[at], clip=clip, **per_token
            )
            loss = loss + config.value_weight * metrics["value_loss"]
        if new.entropy is not None:
            loss = loss - config.entropy_weight * masked_reduce(new.entropy, **per_token)
        if ridge:
            ridge.observe(id(part), new.hidden, old.returns[at], part.mask)
        share = stats["tokens"] / self.tokens
        return loss, metrics | {key: stats[key] * share for key in ("clip_fraction", "approx_kl")}
