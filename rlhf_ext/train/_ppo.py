"""The PPO loop. All its RL arithmetic is done by the ops."""

import collections
import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import AdaptiveKL, _runs, gae, kl_rewards, masked_reduce, ppo_loss, value_loss, whiten
from rlhf_ext._errors import UserTypeError
from rlhf_ext._lm import (
    LanguageModel,
    PolicyOutput,
    Reward,
    Sample,
    Sampler,
    as_prompts,
    scores_of,
    trainable,
)
from rlhf_ext._settings import check_continues
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._critic import Critic
from rlhf_ext.train._rollout import Rollout, describe


class PPOTrainer:
    """Trains `model` in place with PPO, with a KL penalty against a frozen copy of it.

    Under `accelerate launch` or `torchrun`, every process makes the same calls.

    Args:
        model: a causal language model of transformers. It stays on its device, unless there are
            several processes: then it moves to this one's.
        tokenizer: its tokenizer.
        reward: called with a list of prompts and a list of responses; gives a score for each.
        config: the settings.
    """

    def __init__(
        self, model: Any, tokenizer: Any, reward: Reward, config: PPOConfig | None = None
    ) -> None:
        if not callable(reward):
            raise UserTypeError(f"reward must be callable, got {type(reward).__name__}")
        if not isinstance(config, PPOConfig | None):
            raise UserTypeError(f"config must be a PPOConfig, got {type(config).__name__}")
        self.config = config = config or PPOConfig()
        self._reward, self._ranks = reward, _runs.Ranks()
        self._policy = LanguageModel(trainable(model, self._ranks), config)
        self._reference = self._policy.frozen_copy()
        self._critic = Critic(self._policy.width, model.device)
        self._sampler = Sampler(self._policy, tokenizer, self._critic)
        # Checkpoints store the weights under these names.
        trained = torch.nn.ModuleDict({"model": model, "value_head": self._critic})
        self._adam = _runs.Adam(trained, config.adam, config.max_grad_norm, self._ranks)
        self._controller = AdaptiveKL(config.beta, config.target_kl or 1, config.kl_horizon)
        # The count of rollouts so far seeds the next one's sampling.
        self._step = self._rollouts = self._rollouts_at_update = 0

    @property
    def reference_model(self) -> Any:
        """The frozen copy of the starting model, which the KL is measured against."""
        return self._reference.model

    @property
    def can_save(self) -> bool:
        """Whether the weights are those of a whole step. False once an update fails halfway."""
        return self._adam.steps == self._step * self.config.epochs

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return self._step

    def train(self, prompts: Sequence[str]) -> Iterator[dict[str, float]]:
        """Takes the remaining steps as it is iterated, and gives each one's metrics."""
        self._sampler.text.check(prompts := as_prompts(prompts))
        config = self.config
        batches = _runs.batches(prompts, config.batch_size, config.seed, self._step, self._ranks)
        remaining = itertools.islice(batches, max(config.steps - self._step, 0))
        return (self.update(self.rollout(batch)) for batch in remaining)

    @torch.no_grad()
    def rollout(self, prompts: Sequence[str]) -> Rollout:
        """Samples a response to each of this process's prompts, scores it, and finds advantages."""
        ranks, prompts = self._ranks, as_prompts(prompts)

        # 1. Sample, score, and ask the starting model how likely it finds each token.
        first = ranks.offset(len(prompts))
        with ranks.together():
            sample = self._sampler(prompts, self._rollouts, first)
            mask = sample.episodes.mask
            scores = scores_of(self._reward, prompts, sample.responses).to(mask.device)
            ref_logprobs = self._reference.logprobs(sample.episodes)
        self._rollouts += 1

        rewards, kl, advantages, returns = self._advantages(sample, scores, ref_logprobs)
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
        )

    def _advantages(
        self, sample: Sample, scores: Tensor, ref_logprobs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Computes the per-token rewards, each response's KL, the advantages and the returns."""
        config, ranks, mask, paid = self.config, self._ranks, sample.episodes.mask, scores

        # 2. A cut-off response gets the critic's value, its score or a penalty: never two of them.
        truncated = final_values = None
        if config.cut_off == "bootstrap":
            truncated, final_values = sample.truncated, sample.final_values
        elif config.cut_off == "penalty":
            paid = scores.masked_fill(sample.truncated, config.penalty)

        # 3. The reward is -beta * (log pi - log rho) per token, plus the score on the last.
        beta = self._controller.beta
        rewards, kl = kl_rewards(
            paid, sample.logprobs, ref_logprobs, mask, beta=beta, truncated=truncated
        )
        if config.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True, correction=0, process_group=ranks.group)

        # 4. Advantages and returns.
        advantages, returns = gae(
            rewards,
            sample.values,
            mask,
            gamma=config.gamma,
            lam=config.lam,
            truncated=truncated,
            bootstrap_values=final_values,
        )
        return rewards, kl, advantages, returns

    def update(self, rollout: Rollout) -> dict[str, float]:
        """Takes one PPO step on the rollouts of all processes, and returns its metrics."""
        config, ranks = self.config, self._ranks
        if self._step >= config.steps:
            raise RuntimeError(f"all {config.steps} steps are taken: the learning rate is now 0")
        episodes, tokens, metrics = describe(rollout, ranks)
        if config.cut_off == "bootstrap" and metrics["cut_off"] == 1:
            warnings.warn(
                'No response in this batch ended, so with cut_off="bootstrap" none was paid its '
                'score. Set stop_strings, raise max_response_tokens or use cut_off="score".',
                stacklevel=2,
            )

        # 5. A few gradient steps on the whole batch.
        learning_rate = config.learning_rate * (1 - self._step / config.steps)
        advantages = whiten(
            rollout.advantages, rollout.mask, correction=0, process_group=ranks.group
        )
        self._adam.reset()
        for _ in range(config.epochs):
            with ranks.together():  # One rank alone may run out of memory.
                losses = self._backward(rollout, advantages, tokens)
            metrics |= ranks.sums(**losses)
            metrics["gradient_norm"] = self._adam.step(learning_rate)

        # 6. Steer beta towards the target KL.
        beta = self._controller.beta
        if config.target_kl is not None:
            self._controller.update(metrics["kl"], min(episodes, int(config.kl_horizon)))
        self._step, self._rollouts_at_update = self._step + 1, self._rollouts
        return {"step": self._step, **metrics, "beta": beta, "learning_rate": learning_rate}

    def _backward(self, old: Rollout, advantages: Tensor, tokens: int) -> dict[str, float]:
        """Adds up the gradient and the losses' metrics over this rank's micro-batches."""
        config, sums = self.config, collections.defaultdict[str, Any](float)
        size = self._policy.rows_at_once(config.micro_batch_size)
        for at, episodes in old._sample.episodes.split(size):
            new = self._policy.forward(episodes, with_entropy=config.entropy_weight > 0)
            loss, metrics = self._loss(new, old, at, advantages[at], tokens)
            loss.backward()
            for name, share in metrics.items():
                sums[name] += share.detach()
        return {name: total.item() for name, total in sums.items()}

    def _loss(
        self, new: PolicyOutput, old: Rollout, at: Any, advantages: Tensor, tokens: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Computes the loss and the metrics of the micro-batch `at` of the rollout.

        Each is divided by the `tokens` of the whole batch, so micro-batches and ranks add up.
        """
        config, values = self.config, self._critic(new.hidden)
        over: dict[str, Any] = {"mask": old.mask[at], "normalizer": tokens}
        actor, stats = ppo_loss(
            new.logprobs, old.logprobs[at], advantages, clip=config.clip, **over
        )
        critic, _ = value_loss(
            values, old.values[at], old.returns[at], clip=config.value_clip, **over
        )
        loss = actor + config.value_weight * critic
        if new.entropy is not None:
            loss = loss - config.entropy_weight * masked_reduce(new.entropy, **over)
        shares = {
            key: stats[key] * stats["tokens"] / tokens for key in ("clip_fraction", "approx_kl")
        }
        return loss, {"policy_loss": actor, "value_loss": critic, **shares}

    def save(self, path: str | os.PathLike[str], *, rewind: bool = False) -> None:
        """Writes all that `load` needs to the file `path`, whole or not at all.

        With `rewind`, rollouts made since the last update will be drawn again after `load`.
        """
        if not self.can_save:
            raise RuntimeError("an update failed halfway, so there is no whole step to save")
        _runs.save_checkpoint(
            Path(path),
            self._adam,
            starting_model=_runs.fingerprint(self.reference_model),
            config=dataclasses.asdict(self.config),
            step=self._step,
            rollouts=self._rollouts_at_update if rewind else self._rollouts,
            beta=self._controller.beta,
        )

    def load(self, path: str | os.PathLike[str]) -> None:
        """Resumes from a checkpoint. Build the trainer on the run's *starting* model first."""
        state = _runs.load_checkpoint(
            Path(path),
            self._adam,
            _runs.fingerprint(self.reference_model),
            lambda saved: check_continues(self.config, saved["config"]),
        )
        self._step, self._controller.beta = state["step"], state["beta"]
        self._rollouts = self._rollouts_at_update = state["rollouts"]
