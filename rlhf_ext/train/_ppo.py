"""The PPO loop. All its RL arithmetic is done by the ops."""

import collections
import copy
import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from rlhf_ext import AdaptiveKL, gae, kl_rewards, masked_reduce, ppo_loss, value_loss, whiten
from rlhf_ext.train import _checkpoint
from rlhf_ext.train._adam import Adam
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._models import trainable
from rlhf_ext.train._policy import Policy
from rlhf_ext.train._prompts import batches
from rlhf_ext.train._ranks import Ranks
from rlhf_ext.train._rewards import Reward, scores_of
from rlhf_ext.train._rollout import Rollout, describe
from rlhf_ext.train._sampling import Sampler
from rlhf_ext.train._text import as_prompts


class PPOTrainer:
    """Trains `model` in place, against a frozen copy of it.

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
            raise TypeError(f"reward must be callable, got {type(reward).__name__}")
        if not isinstance(config, PPOConfig | None):
            raise TypeError(f"config must be a PPOConfig, got {type(config).__name__}")
        self.config = config = config or PPOConfig()
        self._reward, self._ranks = reward, Ranks()
        self._policy = Policy(trainable(model, self._ranks), config)
        self._reference = copy.deepcopy(self._policy).requires_grad_(False)
        self._sampler = Sampler(self._policy, tokenizer)
        self._adam = Adam(self._policy, config.adam, config.max_grad_norm, self._ranks)
        self._controller = AdaptiveKL(config.beta, config.target_kl or 1, config.kl_horizon)
        self._step = self._rollouts = 0

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return self._step

    def train(self, prompts: Sequence[str]) -> Iterator[dict[str, float]]:
        """Takes the remaining steps as it is iterated, and gives each one's metrics."""
        self._sampler.text.check(prompts := as_prompts(prompts))
        remaining = batches(prompts, self.config, self._step, self._ranks)
        return (self.update(self.rollout(batch)) for batch in remaining)

    @torch.no_grad()
    def rollout(self, prompts: Sequence[str]) -> Rollout:
        """Samples a response to each of this process's prompts, scores it, and finds advantages."""
        config, ranks, prompts = self.config, self._ranks, as_prompts(prompts)

        # 1. Sample, score, and ask the starting model how likely it finds each token.
        first = ranks.offset(len(prompts))
        with ranks.together():
            sample = self._sampler(prompts, self._rollouts, first)
            mask = sample.episodes.mask
            scores = paid = scores_of(self._reward, prompts, sample.responses).to(mask.device)
            ref_logprobs = self._reference.logprobs(sample.episodes)
        self._rollouts += 1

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
        self._step += 1
        return {"step": self._step, **metrics, "beta": beta, "learning_rate": learning_rate}

    def _backward(self, old: Rollout, advantages: torch.Tensor, tokens: int) -> dict[str, float]:
        """Each loss is over the `tokens` of the whole batch, so micro-batches and ranks add up."""
        config, sums = self.config, collections.defaultdict[str, Any](float)
        size = self._policy.rows_at_once(config.micro_batch_size)
        for at, episodes in old._sample.episodes.split(size):
            new = self._policy(episodes, with_entropy=config.entropy_weight > 0)
            over: dict[str, Any] = {"mask": old.mask[at], "normalizer": tokens}
            actor, stats = ppo_loss(
                new.logprobs, old.logprobs[at], advantages[at], clip=config.clip, **over
            )
            critic, _ = value_loss(
                new.values, old.values[at], old.returns[at], clip=config.value_clip, **over
            )
            loss = actor + config.value_weight * critic
            if new.entropy is not None:
                loss = loss - config.entropy_weight * masked_reduce(new.entropy, **over)
            loss.backward()

            sums["policy_loss"] += actor.detach()
            sums["value_loss"] += critic.detach()
            for name in ("clip_fraction", "approx_kl"):
                sums[name] += stats[name] * stats["tokens"] / tokens
        return {name: total.item() for name, total in sums.items()}

    def _is_whole(self) -> bool:
        return self._adam.steps == self._step * self.config.epochs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all that `load` needs to the file `path`, whole or not at all."""
        if not self._is_whole():
            raise RuntimeError("an update failed halfway, so there is no whole step to save")
        _checkpoint.save(
            Path(path),
            self._adam,
            starting_model=_checkpoint.fingerprint(self._reference.model),
            config=dataclasses.asdict(self.config),
            step=self._step,
            rollouts=self._rollouts,
            beta=self._controller.beta,
        )

    def load(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint. Build the trainer on the run's *starting* model first."""
        start = _checkpoint.fingerprint(self._reference.model)
        state = _checkpoint.load(
            Path(path),
            self._adam,
            start,
            lambda saved: self.config._check_continues(saved["config"]),
        )
        self._step, self._rollouts = state["step"], state["rollouts"]
        self._controller.beta = state["beta"]
