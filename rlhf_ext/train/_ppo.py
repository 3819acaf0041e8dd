"""The PPO loop. All its RL arithmetic is done by the ops."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import AdaptiveKL, _lm, _runs, gae, group_advantages, kl_rewards, whiten
from rlhf_ext._data import as_prompts
from rlhf_ext._errors import UserTypeError
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._loss import BatchLoss
from rlhf_ext.train._models import Models
from rlhf_ext.train._rollout import Rollout, describe


class PPOTrainer:
    """Trains `model` in place with PPO, with a KL penalty against the model that it started as.

    Under `accelerate launch` or `torchrun`, every process makes the same calls. A prompt is a text,
    a conversation, or a row: a mapping with a `prompt` and other columns.

    Args:
        model: a causal language model of transformers. It stays on its device, unless there are
            several processes: then it moves to this one's.
        tokenizer: its tokenizer.
        reward: called with a list of prompts, a list of responses, and a list for each column that
            its signature names; gives a score for each response.
        config: the settings.
    """

    def __init__(
        self, model: Any, tokenizer: Any, reward: _lm.Reward, config: PPOConfig | None = None
    ) -> None:
        if not callable(reward):
            raise UserTypeError(f"reward must be callable, got {type(reward).__name__}")
        if not isinstance(config, PPOConfig | None):
            raise UserTypeError(f"config must be a PPOConfig, got {type(config).__name__}")
        self.config = config = config or PPOConfig()
        self._reward, self._ranks = reward, _runs.Ranks()
        self._models = Models(model, config, self._ranks)
        self._sampler = _lm.Sampler(self._models.policy, tokenizer, self._models.critic)
        self._controller = AdaptiveKL(config.beta, config.target_kl or 1, config.kl_horizon)
        # The count of rollouts so far seeds the next one's sampling.
        self._step = self._rollouts = self._rollouts_at_update = 0

    @property
    def reference_model(self) -> Any:
        """The frozen starting model, which the KL is measured against."""
        return self._models.reference.model

    @property
    def can_save(self) -> bool:
        """Whether the weights are those of a whole step. False once an update fails halfway."""
        return self._models.adam.steps == self._step * self.config.epochs

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return self._step

    def train(self, prompts: Sequence[Any]) -> Iterator[dict[str, float]]:
        """Takes the remaining steps as it is iterated, and gives each one's metrics."""
        self._sampler.text.check(prompts := as_prompts(prompts))
        _lm.with_all_columns(self._reward, prompts)
        config, size = self.config, self.config.batch_size // self.config.samples_per_prompt
        batches = _runs.batches(prompts, size, config.seed, self._step, self._ranks)
        remaining = itertools.islice(batches, max(config.steps - self._step, 0))
        return (self.update(self.rollout(batch)) for batch in remaining)

    def rollout(self, prompts: Sequence[Any]) -> Rollout:
        """Samples responses to this process's prompts, scores them, and finds the advantages."""
        return self._rollout(as_prompts(prompts), self.config.samples_per_prompt)

    @torch.no_grad()
    def _rollout(self, prompts: list[str], group_size: int) -> Rollout:
        ranks, models = self._ranks, self._models
        prompts = [prompt for prompt in prompts for _ in range(group_size)]

        # 1. Sample, score, and ask the starting model how likely it finds each token.
        first = ranks.offset(len(prompts))
        with models.whole(reference=False), ranks.together():
            sample = self._sampler(prompts, self._rollouts, first, grouped=group_size > 1)
        with models.whole(policy=False), ranks.together():
            mask = sample.episodes.mask
            scores = _lm.scores_of(self._reward, prompts, sample.responses).to(mask.device)
            ref_logprobs = models.reference.logprobs(sample.episodes)
        self._rollouts += 1

        # 2. A cut-off response gets the critic's value, its score or a penalty: never two of them.
        config, paid = self.config, scores
        unpaid = sample.truncated & (config.cut_off == "bootstrap")
        if config.cut_off == "penalty":
            paid = scores.masked_fill(sample.truncated, config.penalty)

        # 3. The reward is -beta * (log pi - log rho) per token, plus the score on the last.
        # GRPO has its KL in the loss instead.
        beta = 0 if config.advantage == "grpo" else self._controller.beta
        rewards, kl = kl_rewards(
            paid, sample.logprobs, ref_logprobs, mask, beta=beta, truncated=unpaid
        )

        # 4. Advantages and returns.
        if config.advantage == "gae":
            rewards, sample, advantages, returns = self._by_critic(rewards, sample, unpaid)
        else:
            advantages, returns = self._by_group(rewards, mask, group_size)
        return Rollout(
            prompts=prompts,
            responses=sample.responses,
            stops=sample.stops,
            scores=scores,
            kl=kl,
            tokens=sample.episodes.tokens,
            mask=mask,
            logprobs=sample.logprobs,
            values=sample.values,
            rewards=rewards,
            advantages=advantages,
            returns=returns,
            _sample=sample,
            _ref_logprobs=ref_logprobs,
        )

    def _by_critic(
        self, rewards: Tensor, sample: _lm.Sample, unpaid: Tensor
    ) -> tuple[Tensor, _lm.Sample, Tensor, Tensor]:
        """GAE. Returns the rewards and the sample as it used them, its advantages and returns."""
        config, ranks, mask = self.config, self._ranks, sample.episodes.mask
        if config.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True, correction=0, process_group=ranks.group)
        if self._models.ridge and self._step == 0:
            # Until the critic's first fit, the best guess is the paid responses' mean return.
            paid = ranks.sums(total=rewards[~unpaid].sum().item(), count=(~unpaid).sum().item())
            guess = paid["total"] / max(paid["count"], 1)
            final = torch.full_like(sample.final_values, guess)
            sample = dataclasses.replace(sample, values=guess * mask.float(), final_values=final)
        ends = {"truncated": unpaid, "bootstrap_values": sample.final_values}
        advantages, returns = gae(
            rewards, sample.values, mask, gamma=config.gamma, lam=config.lam, **ends
        )
        return rewards, sample, advantages, returns

    def _by_group(self, rewards: Tensor, mask: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """GRPO or RLOO. Every token gets its response's advantage and return."""
        totals, rloo = rewards.sum(-1), self.config.advantage == "rloo"
        baseline, scale = ("leave_one_out", "none") if rloo else ("mean", "group")
        advantages = group_advantages(totals, size, baseline=baseline, scale=scale)
        return advantages[:, None] * mask, totals[:, None] * mask

    def update(self, rollout: Rollout) -> dict[str, float]:
        """Takes one PPO step on the rollouts of all processes, and returns its metrics."""
        config, ranks, models = self.config, self._ranks, self._models
        if self._step >= config.steps:
            raise RuntimeError(f"all {config.steps} steps are taken: the learning rate is now 0")
        episodes, tokens, metrics = describe(rollout, config, ranks)
        advantages, beta = rollout.advantages, self._controller.beta
        if config.advantage == "gae":
            advantages = whiten(advantages, rollout.mask, correction=0, process_group=ranks.group)

        # 5. A few gradient steps on the whole batch, and a new fit of the critic.
        learning_rate = config.learning_rate * (1 - self._step / config.steps)
        loss = BatchLoss(models, rollout, advantages, beta, episodes, tokens)
        size = models.policy.rows_at_once(config.micro_batch_size)
        models.adam.reset()
        for epoch in range(config.epochs):
            parts = rollout._sample.episodes.split(size)
            fits = models.ridge if epoch == config.epochs - 1 else None
            metrics |= models.engine.backward(loss.passes(parts, fits))
            metrics["gradient_norm"] = models.adam.step(learning_rate)
        if models.ridge:
            models.ridge.fit(episodes)

        # 6. Steer beta towards the target KL.
        if config.target_kl is not None:
            self._controller.update(metrics["kl"], min(episodes, int(config.kl_horizon)))
        self._step, self._rollouts_at_update = self._step + 1, self._rollouts
        return {"step": self._step, **metrics, "beta": beta, "learning_rate": learning_rate}

    def save(self, path: str | os.PathLike[str], *, rewind: bool = False) -> None:
        """Writes all that `load` needs to the file `path`, whole or not at all.

        With `rewind`, rollouts made since the last update will be drawn again after `load`.
        """
        if not self.can_save:
            raise RuntimeError("an update failed halfway, so there is no whole step to save")
        rollouts = self._rollouts_at_update if rewind else self._rollouts
        beta = self._controller.beta
        self._models.save(Path(path), step=self._step, rollouts=rollouts, beta=beta)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Resumes from a checkpoint. Build the trainer on the run's *starting* model first."""
        state = self._models.load(Path(path))
        self.config, self._step = self._models.config, state["step"]
        self._controller.beta = state["beta"]
        self._rollouts = self._rollouts_at_update = state["rollouts"]

    def save_model(self, folder: str | os.PathLike[str]) -> None:
        """Replaces `folder` by the model, or its adapter, and the tokenizer, for transformers."""
        self._models.export(self._sampler.text.tokenizer, Path(folder))
