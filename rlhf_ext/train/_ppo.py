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
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._loss import BatchLoss
from rlhf_ext.train._models import Models
from rlhf_ext.train._rollout import Rollout, describe, is_far_off, mean_of

# A run stops after this many responses in a row that are paid no score: from its start, and later.
_UNPAID_AT_FIRST, _UNPAID_LATER = 32, 512


class PPOTrainer:
    """Trains `model` in place with PPO, with a KL penalty against the model that it started as.

    Under `accelerate launch` or `torchrun`, every process makes the same calls. A prompt is a text,
    a conversation, or a row: a mapping with a `prompt` and other columns.

    Args:
        model: a causal language model of transformers. It stays on its device, unless there are
            several processes: then it moves to this one's. 16-bit weights that are trained become
            float32, and a bfloat16 model still computes in bfloat16.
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
        self._unpaid_steps, self._awaits_iteration = 0, False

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
        self._awaits_iteration = self._step < config.steps

        def steps() -> Iterator[dict[str, float]]:
            self._awaits_iteration = False
            for batch in remaining:
                yield self.update(self.rollout(batch))

        return steps()

    def rollout(self, prompts: Sequence[Any]) -> Rollout:
        """Samples responses to this process's prompts, scores them, and finds the advantages."""
        with self._ranks.together():
            self._sampler.text.check_seen_whole(prompts := as_prompts(prompts))
        return self._rollout(prompts, self.config.samples_per_prompt)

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
            _adam_steps=models.adam.steps,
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

        def estimate(rewards: Tensor, values: Tensor, final: Tensor) -> tuple[Tensor, Tensor]:
            ends = {"truncated": unpaid, "bootstrap_values": final}
            return gae(rewards, values, mask, gamma=config.gamma, lam=config.lam, **ends)

        advantages, returns = estimate(rewards, sample.values, sample.final_values)
        exposed = self._models.ridge and ranks.sums(count=unpaid.sum().item())["count"]
        if exposed and is_far_off(sample.values, returns, mask, ranks):
            # The rewards have moved since the fit, and cut-off responses would be paid the old
            # level. Advantages are linear in the level, so find the one at which their mean is 0.
            ones = mask.float()
            slope = mean_of(mask, ranks, estimate(0 * ones, ones, ones[:, 0])[0])
            shift = mean_of(mask, ranks, advantages) / -slope if slope else 0
            values, final = sample.values + shift * ones, sample.final_values + shift
            sample = dataclasses.replace(sample, values=values, final_values=final)
            advantages, returns = estimate(rewards, values, final)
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
        self._check_paid(metrics["cut_off"], episodes)
        advantages, beta = rollout.advantages, self._controller.beta
        if config.advantage == "gae":
            advantages = whiten(advantages, rollout.mask, correction=0, process_group=ranks.group)

        # 5. A few gradient steps on the whole batch, and a new fit of the critic.
        learning_rate = config.learning_rate * (1 - self._step / config.steps)
        loss = BatchLoss(
            models, rollout, advantages, beta, episodes, tokens, rollout.logprobs.clone()
        )
        size = models.policy.rows_at_once(config.micro_batch_size)
        models.adam.reset()
        for epoch in range(config.epochs):
            parts = rollout._sample.episodes.split(size)
            fits = models.ridge if epoch == config.epochs - 1 else None
            as_sampled = models.adam.steps == rollout._adam_steps
            metrics |= models.engine.backward(loss.passes(parts, fits, as_sampled))
            metrics["gradient_norm"] = models.adam.step(learning_rate)
        if models.ridge:
            models.ridge.fit(episodes)
        gaps = (loss.old_logprobs - rollout.logprobs).square()
        metrics["sampler_gap"] = mean_of(rollout.mask, ranks, gaps) ** 0.5

        # 6. Steer beta towards the target KL.
        if config.target_kl is not None:
            self._controller.update(metrics["kl"], min(episodes, int(config.kl_horizon)))
        self._step, self._rollouts_at_update = self._step + 1, self._rollouts
        self._awaits_iteration = False
        return {"step": self._step, **metrics, "beta": beta, "learning_rate": learning_rate}

    def _check_paid(self, cut_off: float, episodes: int) -> None:
        """Stops a run whose reward never counts, as all responses are cut off."""
        config = self.config
        unpaid = self._unpaid_steps + 1 if cut_off == 1 and config.cut_off != "score" else 0
        limit = _UNPAID_AT_FIRST if unpaid > self._step else _UNPAID_LATER
        if unpaid * episodes >= limit or unpaid == config.steps:
            raise UserValueError(
                f"none of the last {unpaid * episodes} responses ended within "
                f"{config.max_response_tokens} tokens, so with cut_off={config.cut_off!r} none was "
                "paid its score: set stop_strings, raise max_response_tokens or use cut_off='score'"
            )
        self._unpaid_steps = unpaid

    def _check_iterated(self) -> None:
        if self._awaits_iteration:
            raise RuntimeError(
                "train() was called but never iterated, so it has taken no step: "
                "write `for metrics in trainer.train(prompts): ...`"
            )

    def save(self, path: str | os.PathLike[str], *, rewind: bool = False) -> None:
        """Writes all that `load` needs to the file `path`, whole or not at all.

        With `rewind`, rollouts made since the last update will be drawn again after `load`.
        """
        self._check_iterated()
        if not self.can_save:
            raise RuntimeError("an update failed halfway, so there is no whole step to save")
        rollouts = self._rollouts_at_update if rewind else self._rollouts
        beta = self._controller.beta
        self._models.save(Path(path), step=self._step, rollouts=rollouts, beta=beta)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Resumes from a checkpoint. Build the trainer on the run's *starting* model first."""
        models = self._models
        state = models.load(Path(path))
        self.config, self._step = models.config, state["step"]
        self._sampler = _lm.Sampler(models.policy, self._sampler.text.tokenizer, models.critic)
        self._controller.beta = state["beta"]
        self._rollouts = self._rollouts_at_update = state["rollouts"]

    def save_model(self, folder: str | os.PathLike[str]) -> None:
        """Saves the model, or its adapter, and the tokenizer, for transformers.

        It replaces an earlier model's files in `folder`, and leaves all others.
        """
        self._check_iterated()
        self._models.export(self._sampler.text.tokenizer, Path(folder))
