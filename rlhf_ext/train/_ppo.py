"""The PPO loop. All its RL arithmetic is done by the ops."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from rlhf_ext import AdaptiveKL, _lm, _runs, kl_rewards
from rlhf_ext._data import as_prompts, shuffled
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._loss import BatchLoss
from rlhf_ext.train._models import Models
from rlhf_ext.train._rollout import Rollout, describe, mean_of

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

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """Inside this block each process can run the model and its reference, even with `fsdp`."""
        return self._models.whole()

    def train(self, prompts: Sequence[Any]) -> Iterator[dict[str, float]]:
        """Takes the remaining steps as it is iterated, and gives each one's metrics."""
        batches = self.batches(prompts)
        self._awaits_iteration = self._step < self.config.steps

        def steps() -> Iterator[dict[str, float]]:
            self._awaits_iteration = False
            for batch in batches:
                yield self.update(self.rollout(batch))

        return steps()

    def batches(self, prompts: Sequence[Any]) -> Iterator[Sequence[str]]:
        """Checks the prompts, and gives this process's share of them for each remaining step."""
        self._sampler.text.check(prompts := as_prompts(prompts))
        _lm.with_all_columns(self._reward, prompts)
        config, ranks = self.config, self._ranks
        if (size := config.batch_size // config.samples_per_prompt) < ranks.count:
            raise UserValueError(
                f"batch_size must give each of the {ranks.count} processes a prompt, but has {size}"
            )
        order, steps = shuffled(prompts, config.seed, self._step * size), config.steps - self._step
        return (ranks.share(list(itertools.islice(order, size))) for _ in range(steps))

    @torch.no_grad()
    def rollout(self, prompts: Sequence[Any], *, samples_per_prompt: int | None = None) -> Rollout:
        """Samples responses to this process's prompts, scores them, and finds the advantages."""
        config, ranks, models = self.config, self._ranks, self._models
        group = samples_per_prompt or config.samples_per_prompt
        with ranks.together():
            self._sampler.text.check_seen_whole(prompts := as_prompts(prompts))
        prompts = [prompt for prompt in prompts for _ in range(group)]

        # 1. Sample, score, and ask the starting model how likely it finds each token.
        first = ranks.offset(len(prompts))
        with models.whole(reference=False), ranks.together():
            sample = self._sampler(prompts, self._rollouts, first)
        with models.whole(policy=False), ranks.together():
            mask = sample.episodes.mask
            scores = _lm.scores_of(self._reward, prompts, sample.responses).to(mask.device)
            ref_logprobs = models.reference.logprobs(sample.episodes)
        self._rollouts += 1

        # 2. A cut-off response gets the critic's value, its score or a penalty: never two of them.
        paid, unpaid = scores, sample.truncated & (config.cut_off == "bootstrap")
        if config.cut_off == "penalty":
            paid = scores.masked_fill(sample.truncated, config.penalty)

        # 3. The reward is -beta * (log pi - log rho) per token, plus the score on the last.
        beta = 0 if models.estimator.kl_in_loss else self._controller.beta
        rewards, kl = kl_rewards(
            paid, sample.logprobs, ref_logprobs, mask, beta=beta, truncated=unpaid
        )

        # 4. Advantages and returns.
        estimate = models.estimator.estimate(rewards, sample, unpaid, group)
        return Rollout(
            prompts=prompts,
            responses=sample.responses,
            stops=sample.stops,
            scores=scores,
            kl=kl,
            tokens=sample.episodes.tokens,
            mask=mask,
            logprobs=sample.logprobs,
            values=estimate.sample.values,
            rewards=estimate.rewards,
            advantages=estimate.advantages,
            returns=estimate.returns,
            _sample=estimate.sample,
            _ref_logprobs=ref_logprobs,
            _group=group,
            _adam_steps=models.adam.steps,
        )

    def update(self, rollout: Rollout) -> dict[str, float]:
        """Takes one PPO step on the rollouts of all processes, and returns its metrics."""
        config, ranks, models = self.config, self._ranks, self._models
        if self._step >= config.steps:
            raise RuntimeError(f"all {config.steps} steps are taken: the learning rate is now 0")
        episodes, tokens, metrics = describe(rollout, ranks)
        metrics |= models.estimator.metrics(rollout)
        self._check_paid(metrics["cut_off"], episodes)

        # 5. A few gradient steps on the whole batch.
        advantages, beta = models.estimator.begin_update(rollout), self._controller.beta
        learning_rate = config.learning_rate * (1 - self._step / config.steps)
        loss = BatchLoss(
            models, rollout, advantages, beta, episodes, tokens, rollout.logprobs.clone()
        )
        models.adam.reset()
        for epoch in range(config.epochs):
            metrics |= models.engine.backward(loss.passes(last_epoch=epoch == config.epochs - 1))
            metrics["gradient_norm"] = models.adam.step(learning_rate)
        models.estimator.end_update(episodes)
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
