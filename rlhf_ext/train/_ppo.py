"""The PPO loop. All its RL arithmetic is done by the ops."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import AdaptiveKL, gae, kl_rewards, ppo_loss, value_loss, whiten
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._policy import Episodes, Policy
from rlhf_ext.train._prompts import batches
from rlhf_ext.train._rewards import checked_scores
from rlhf_ext.train._text import Text

Reward = Callable[[list[str], list[str]], Tensor | Sequence[float]]


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """A batch of episodes. Tensors are `[batch]`, or `[batch, tokens]` and valid under `mask`."""

    prompts: list[str]
    responses: list[str]
    stops: list[str]  # Why each response stopped: "eos", "stop_token" or "length".
    scores: Tensor  # As the reward gave them, however cut-off responses are treated.
    kl: Tensor  # Each response's summed log-ratio to the reference.
    tokens: Tensor
    mask: Tensor
    logprobs: Tensor
    values: Tensor
    advantages: Tensor  # Before whitening.
    returns: Tensor
    _episodes: Episodes


class PPOTrainer:
    """Trains `model` in place, on the device it is on, against a frozen copy of it.

    Args:
        model: a causal language model of transformers.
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
        if not hasattr(model, "generation_config"):
            raise TypeError(f"model must be a loaded causal LM, got {type(model).__name__}")
        if not any(weight.requires_grad for weight in model.parameters()):
            raise ValueError("model must have a weight to train, but all are frozen")
        self.config = config = config or PPOConfig()
        self._reward = reward
        self._text = Text(model, tokenizer, config)
        self._policy = Policy(model, config.temperature)
        self._reference = copy.deepcopy(self._policy).requires_grad_(False)
        self._optimizer = torch.optim.Adam(self._policy.parameters(), eps=1e-5, fused=True)
        self._controller = AdaptiveKL(config.beta, config.target_kl or 1, config.kl_horizon)
        self._generator = torch.Generator(model.device).manual_seed(config.seed)
        self._step = 0

    def train(self, prompts: Sequence[str]) -> Iterator[dict[str, float]]:
        """Takes the remaining steps as it is iterated, and gives each one's metrics."""
        self._text.tokenize(prompts)  # A bad prompt fails now, not when its batch comes up.
        remaining = batches(prompts, self.config, first_step=self._step)
        return (self.update(self.rollout(batch)) for batch in remaining)

    @torch.no_grad()
    def rollout(self, prompts: Sequence[str]) -> Rollout:
        """Samples a response to each prompt, scores it and estimates its advantages."""
        config, text = self.config, self._text

        # 1. Sample, with dropout off.
        prompt_tokens, prompt_mask = text.encode(prompts)
        sample = self._policy.eval().sample(
            prompt_tokens,
            prompt_mask,
            config.max_response_tokens,
            text.eos_ids,
            text.stop_ids,
            self._generator,
        )
        episodes, mask = sample.episodes, sample.episodes.mask
        responses = text.decode(episodes.tokens, mask)
        scores = checked_scores(self._reward(list(prompts), list(responses)), responses)
        scores = paid = scores.to(mask.device)

        # 2. A cut-off response gets the critic's value, its score or a penalty: never two of them.
        truncated = final_values = None
        if config.cut_off == "bootstrap":
            truncated, final_values = sample.truncated, sample.final_values
        elif config.cut_off == "penalty":
            paid = scores.masked_fill(sample.truncated, config.penalty)

        # 3. The reward is -beta * (log pi - log rho) per token, plus the score on the last.
        ref_logprobs, _ = self._reference(episodes)
        beta = self._controller.beta
        rewards, kl = kl_rewards(
            paid, sample.logprobs, ref_logprobs, mask, beta=beta, truncated=truncated
        )
        if config.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True, correction=0)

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
            prompts=list(prompts),
            responses=responses,
            stops=episodes.stops,
            scores=scores,
            kl=kl,
            tokens=episodes.tokens,
            mask=mask,
            logprobs=sample.logprobs,
            values=sample.values,
            advantages=advantages,
            returns=returns,
            _episodes=episodes,
        )

    def update(self, rollout: Rollout) -> dict[str, float]:
        """Takes one PPO step on `rollout`, and returns its metrics."""
        config, mask, size = self.config, rollout.mask, len(rollout.stops)
        if self._step >= config.steps:
            raise RuntimeError(f"all {config.steps} steps are taken: the learning rate is now 0")
        if config.cut_off == "bootstrap" and set(rollout.stops) == {"length"}:
            warnings.warn(
                'No response in this batch ended, so with cut_off="bootstrap" none was paid its '
                'score. Set stop_strings, raise max_response_tokens or use cut_off="score".',
                stacklevel=2,
            )

        # 5. Steer beta towards the target KL.
        beta, kl = self._controller.beta, rollout.kl.mean().item()
        if config.target_kl is not None:
            self._controller.update(kl, min(size, int(config.kl_horizon)))

        # 6. A few gradient steps on the whole batch.
        learning_rate = config.learning_rate * (1 - self._step / config.steps)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        advantages = whiten(rollout.advantages, mask, correction=0)
        self._forget_old_weights()
        for _ in range(config.epochs):
            logprobs, values = self._policy.eval()(rollout._episodes)
            actor, stats = ppo_loss(logprobs, rollout.logprobs, advantages, mask, clip=config.clip)
            critic, _ = value_loss(
                values, rollout.values, rollout.returns, mask, clip=config.value_clip
            )
            loss = actor + config.value_weight * critic
            if not loss.isfinite():
                raise FloatingPointError(f"the loss is {loss.item()} at step {self._step + 1}")
            loss.backward()
            self._optimizer.step()
            self._forget_old_weights()

        self._step += 1
        return {
            "step": self._step,
            "score": rollout.scores.mean().item(),
            "kl": kl,
            "beta": beta,
            "learning_rate": learning_rate,
            "response_tokens": stats["tokens"].item() / size,
            "stopped_eos": rollout.stops.count("eos") / size,
            "stopped_token": rollout.stops.count("stop_token") / size,
            "cut_off": rollout.stops.count("length") / size,
            # These four are of the last epoch.
            "policy_loss": actor.item(),
            "value_loss": critic.item(),
            "clip_fraction": stats["clip_fraction"].item(),
            "approx_kl": stats["approx_kl"].item(),
        }

    def _forget_old_weights(self) -> None:
        """Drops their gradients, and the copies that an enclosing autocast would go on using."""
        self._optimizer.zero_grad()
        torch.clear_autocast_cache()
