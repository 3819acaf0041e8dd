"""The loss of a batch, as a sum over micro-batches."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import hf, importance_weights, masked_kl, masked_reduce
from rlhf_ext._lm import Episodes
from rlhf_ext._runs import Pass, Ranks
from rlhf_ext.train._metrics import mean_of
from rlhf_ext.train._models import Models
from rlhf_ext.train._objectives import OBJECTIVES
from rlhf_ext.train._rollout import Rollout

_MOST_WEIGHT = 2.0  # Of a token that another sampler found less likely than the policy does.
_OF_THE_RATIO = ("clip_fraction", "approx_kl")
Term = tuple[Tensor, dict[str, Tensor]]  # A micro-batch's share of a loss, and of its metrics.


class BatchLoss:
    """Each term is divided by the whole batch's size, so micro-batches and ranks add up.

    Responses that add nothing to the gradient count in that size, and get no pass.
    """

    def __init__(self, models: Models, old: Rollout, beta: float, ranks: Ranks) -> None:
        self.models, self.old, self._ranks = models, old, ranks
        self._beta = beta if models.estimator.kl_in_loss else 0
        self._advantages = models.estimator.begin_update(old)
        self._scored = old.mask  # A teacher also teaches the responses that no reward has judged.
        if models.teacher:
            self._scored = old.mask | (old._written & old.scores.isnan()[:, None])
        is_needed = self._needed()
        self._passed = old.mask & is_needed[:, None]
        counts = {"episodes": old.mask.any(-1), "tokens": old.mask, "passed": self._passed}
        counts["scored"] = self._scored
        sizes = ranks.sums(**{name: mask.sum().item() for name, mask in counts.items()})
        self.episodes = int(sizes["episodes"])
        self._tokens, self._passed_tokens, self._scored_tokens = (
            max(int(sizes[name]), 1) for name in ("tokens", "passed", "scored")
        )
        rows, size = is_needed.nonzero()[:, 0].tolist(), models.config.micro_batch_size
        self._parts = (
            list(replace(old._episodes, mask=self._scored).split(size, rows)) if rows else []
        )
        self._taught: dict[int, hf.TeacherOutputs] = {}
        self._old_logprobs = old.logprobs.clone()  # What the ratio is taken against.
        self._weights = None
        if not torch.equal(old.logprobs, old._sampler_logprobs):
            given = old.logprobs, old._sampler_logprobs, old.mask
            self._weights = importance_weights(*given, max_ratio=_MOST_WEIGHT)[0]

    def _needed(self) -> Tensor:
        """Marks the responses that add to the gradient, and so need a pass."""
        models = self.models
        if self._beta or models.config.entropy_weight or models.critic or models.teacher:
            return self._scored.any(-1)
        return (self._scored & (self._advantages != 0)).any(-1)

    def passes(self, last_epoch: bool) -> list[Pass]:
        """A pass for each micro-batch."""
        of = self._of if self.models.has_reward else self._of_teacher_alone
        passes: list[Pass] = [functools.partial(of, *part, last_epoch) for part in self._parts]
        return passes or [self._of_nothing]

    def sampler_gap(self) -> float:
        """The rms difference between the sampler's log-probs and the first epoch's."""
        gaps = (self._old_logprobs - self.old._sampler_logprobs).square()
        return mean_of(self._passed, self._ranks, gaps) ** 0.5

    def _ref_logprobs(self, at: Any) -> Tensor:
        """The reference's log-probs for the micro-batch `at`.

        Where the reference itself was sampled from, these are the first epoch's own, so that the
        KL and its gradient start at exactly 0.
        """
        given = self.old._ref_logprobs[at]
        is_reference = (given == self.old.logprobs[at]).all(-1, keepdim=True)
        return self._old_logprobs[at].where(is_reference, given)

    def _teacher_outputs(self, part: Episodes, last_epoch: bool) -> hf.TeacherOutputs:
        """The teacher's outputs on a micro-batch. Later epochs reuse any but logits."""
        assert self.models.teacher
        outputs = self._taught.pop(id(part), None) or self.models.teacher.outputs(part)
        if not last_epoch and not outputs.holds_logits:
            self._taught[id(part)] = outputs
        return outputs

    def _of_nothing(self) -> Term:
        """A pass over one token, whose gradient is 0.

        Other ranks wait for this one's gradient, and Adam would not move a weight that has none.
        """
        models = self.models
        token, seen = self.old.tokens.new_zeros(1, 1), self.old.mask.new_ones(1, 1)
        new = models.policy.forward(Episodes(token, seen, token, seen, ~seen))
        critic = models.critic if models.config.critic == "paper" else None
        zero = new.logprobs.sum() + (0 * critic(new.hidden).sum() if critic else 0)
        return zero, dict.fromkeys(
            ("policy_loss", *_OF_THE_RATIO) if models.has_reward else (), zero
        )

    def _of_teacher_alone(self, at: Any, part: Episodes, last_epoch: bool) -> Term:
        taught = self._teacher_outputs(part, last_epoch)
        return self._teachers_term(self.models.policy.divergence(part, taught), part.mask)

    def _teachers_term(self, divergences: Tensor, mask: Tensor) -> Term:
        mean = masked_reduce(divergences, mask, normalizer=self._scored_tokens)
        return self.models.config.teacher_weight * mean, {"divergence": mean}

    def _reduction(self) -> dict[str, Any]:
        """How the policy loss and the KL are reduced."""
        config = self.models.config
        reduction = config.reduction or OBJECTIVES[config.objective].reduction
        size = self._tokens if reduction == "token_mean" else max(self.episodes, 1)
        return {"reduction": reduction, "normalizer": None if reduction == "sum" else size}

    def _of(self, at: Any, part: Episodes, last_epoch: bool) -> Term:
        models, config, old = self.models, self.models.config, self.old
        taught = self._teacher_outputs(part, last_epoch) if models.teacher else None
        new = models.policy.forward(part, with_entropy=config.entropy_weight > 0, teacher=taught)
        # Under the weights that sampled, any difference from the rollout's log-probs is rounding.
        is_fresh = (old._adam_steps[at[0]] == models.adam.steps)[:, None]
        self._old_logprobs[at] = (
            new.logprobs.detach().float().where(is_fresh, self._old_logprobs[at])
        )
        per_token: dict[str, Any] = {"mask": old.mask[at], "normalizer": self._tokens}
        over, clip = per_token | self._reduction(), config.clip or 0

        policy_loss = OBJECTIVES[config.objective].with_clip(
            clip, clip if config.clip_high is None else config.clip_high
        )
        weights = None if self._weights is None else self._weights[at]
        given = new.logprobs, self._old_logprobs[at], self._advantages[at]
        loss, stats = policy_loss(*given, weights=weights, **over)
        critic_loss, metrics = models.estimator.loss(new.hidden, old, at, last_epoch, **per_token)
        metrics = {"policy_loss": loss, **metrics}
        if self._beta:
            loss = loss + self._beta * masked_kl(new.logprobs, self._ref_logprobs(at), **over)
        if critic_loss is not None:
            loss = loss + critic_loss
        if new.entropy is not None:
            loss = loss - config.entropy_weight * masked_reduce(new.entropy, **per_token)
        if new.divergence is not None:
            distilled, own = self._teachers_term(new.divergence, part.mask)
            loss, metrics = loss + distilled, metrics | own
        share = stats["tokens"] / self._passed_tokens
        return loss, metrics | {key: stats[key] * share for key in _OF_THE_RATIO}
