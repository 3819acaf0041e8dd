"""The PPO loop. All its RL arithmetic is done by the ops."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rlhf_ext import AdaptiveKL, _lm, _runs, kl_rewards
from rlhf_ext._data import PromptLike, as_prompts, left_for_training, read_eval_prompts, shuffled
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext.train._agent import Agent, Tool
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._episodes import EpisodeSampler
from rlhf_ext.train._evaluation import evaluation, sampler_at
from rlhf_ext.train._loss import BatchLoss
from rlhf_ext.train._metrics import describe
from rlhf_ext.train._models import Models
from rlhf_ext.train._rollout import Rollout, check_none_undone, edits_of, sealed, unestimated

# A run stops after this many responses in a row that are paid no score: from its start, and later.
_UNPAID_AT_FIRST, _UNPAID_LATER = 32, 512
_MOST_UNJUDGED = 512  # Likewise for those that no reward judges, which may well be most.


class PPOTrainer:
    """Trains `model` in place with PPO, with a KL penalty against the model that it started as.

    Under `accelerate launch` or `torchrun`, every process makes the same calls. A prompt is a text,
    a conversation, or a row: a mapping with a `prompt` and other columns.

    Args:
        model: a causal language model of transformers. It stays on its device, unless there are
            several processes: then it moves to this one's. 16-bit weights that are trained become
            float32, and a bfloat16 model still computes in bfloat16.
        tokenizer: its tokenizer.
        reward: a function that gives a score, or None, for each response; or several, by name. It
            gets a list for each of `prompts`, `responses`, `completions`, `completion_ids` and the
            columns that its signature names. It may be None if there is a `teacher`, or an
            environment with a `get_reward`.
        config: the settings.
        generate: samples in our place. Given a list of prompts' ids, it returns a mapping for each,
            with `tokens`, `truncated`, and optionally `mask` and `logprobs`.
        tools: functions that the model may call, with type hints and docstrings.
        environment_factory: makes an environment for each episode. See docs/agents.md.
        teacher: a language model with the same tokenizer, whose divergence is added to the loss.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        reward: _lm.Reward | Mapping[str, _lm.Reward] | None = None,
        config: PPOConfig | None = None,
        *,
        generate: _lm.Generate | None = None,
        tools: Sequence[Tool] | None = None,
        environment_factory: Callable[[], Any] | None = None,
        teacher: Any = None,
    ) -> None:
        if generate is not None and not callable(generate):
            raise UserTypeError(f"generate must be callable, got {type(generate).__name__}")
        if not isinstance(config, PPOConfig | None):
            raise UserTypeError(f"config must be a PPOConfig, got {type(config).__name__}")
        self.config = config = config or PPOConfig()
        self._agent = agent = Agent(tools, environment_factory)
        self._rewards, self._ranks = agent.rewards(reward, config.reward_weights), _runs.Ranks()
        if generate and agent:
            raise UserValueError(
                "generate samples whole episodes, so it takes no tools or environment"
            )
        if not (has_reward := bool(self._rewards.count)) and teacher is None:
            raise UserTypeError(
                "there is nothing to learn from: give a reward, a teacher, or an environment that "
                "has a get_reward"
            )
        self._models = models = Models(model, tokenizer, teacher, config, has_reward, self._ranks)
        replies = _lm.Sampler(models.policy, tokenizer, models.critic, generate, config.top_p)
        self._sampler = EpisodeSampler(replies, agent, config)
        self._controller = AdaptiveKL(config.beta, config.target_kl or 1, config.kl_horizon)
        # The count of rollouts so far seeds the next one's sampling.
        self._step = self._rollouts = self._rollouts_at_update = 0
        self._unpaid_steps = self._unjudged_steps = 0
        self._awaits_iteration = False

    @property
    def reference_model(self) -> Any:
        """The frozen starting model, which the KL is measured against."""
        if not self._models.reference:
            raise AttributeError(
                "a run with no KL penalty keeps no reference model: set measure_kl"
            )
        return self._models.reference.model

    @property
    def stop_token_ids(self) -> list[int]:
        """The ids that end a response: the model's EOS tokens and its template's end of turn."""
        return sorted(self._sampler.text.eos) if self.config.stop_at_eos else []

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
        unseen = self._checked(found) if (found := self._eval_prompts()) else []
        batches = self._batches(prompts, unseen)
        self._awaits_iteration = self._step < self.config.steps

        def steps() -> Iterator[dict[str, float]]:
            self._awaits_iteration = False
            for batch in batches:
                metrics = self.update(self.rollout(batch))
                is_due = self.config.evaluates_after(self._step)
                yield metrics | (self.evaluate(unseen) if is_due else {})

        return steps()

    def batches(self, prompts: Sequence[Any]) -> Iterator[Sequence[PromptLike]]:
        """Checks the prompts, and gives this process's share of them for each remaining step.

        Pass each batch to `rollout`. Prompts that are also in `eval_prompts` are left out.
        """
        return self._batches(prompts, self._eval_prompts())

    def _eval_prompts(self) -> Sequence[PromptLike]:
        return read_eval_prompts(self.config.eval_prompts)

    def _batches(
        self, prompts: Sequence[Any], unseen: Sequence[PromptLike]
    ) -> Iterator[Sequence[PromptLike]]:
        config, ranks = self.config, self._ranks
        prompts = left_for_training(self._checked(prompts), self._agent.with_tasks(unseen))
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
            prompts = as_prompts(prompts)
            self._sampler.text.check_seen_whole(list(map(self._agent.for_model, prompts)))
        prompts = [prompt for prompt in prompts for _ in range(group)]

        # 1. Sample, score, and ask the starting model how likely it finds each token.
        first = ranks.offset(len(prompts))
        with models.whole(reference=False), ranks.together():
            sample = self._sampler(prompts, self._rollouts, first)
        with ranks.together():
            scores = self._rewards(sample.prompts, sample.completions)
        ref_logprobs = models.reference_logprobs(sample)
        self._rollouts += 1
        groups = torch.arange(len(prompts)) // group + (self._rollouts << 32)
        rollout = unestimated(prompts, sample, scores, ref_logprobs, groups, models.adam.steps)
        return sealed(self._estimated(self._rewarded(rollout)))

    def _rewarded(self, rollout: Rollout) -> Rollout:
        # 2. A cut-off response gets the critic's value, its score or a penalty: never two of them.
        config, paid = self.config, rollout.scores.nan_to_num()
        if config.cut_off == "penalty":
            paid = paid.masked_fill(rollout._truncated, config.penalty)

        # 3. The reward is -beta * (log pi - log rho) per token, plus the score on the last.
        beta = 0 if self._models.estimator.kl_in_loss else self._controller.beta
        given = paid, rollout.logprobs, rollout._ref_logprobs, rollout._written
        rewards, kl = kl_rewards(*given, beta=beta, truncated=self._unpaid(rollout))
        mask = rollout._written & ~rollout.scores.isnan()[:, None]  # Less what no reward judged.
        kl = kl if self._models.reference else torch.full_like(kl, torch.nan)
        return replace(rollout, rewards=rewards * mask, kl=kl, mask=mask)

    def _estimated(self, rollout: Rollout) -> Rollout:
        # 4. Advantages and returns.
        return self._models.estimator.estimate(rollout, self._unpaid(rollout))

    def _unpaid(self, rollout: Rollout) -> torch.Tensor:
        return rollout._truncated & (self.config.cut_off == "bootstrap")

    def _with_edits(self, rollout: Rollout) -> Rollout:
        """Computes again what follows from the fields that the user has changed, on any rank."""
        with self._ranks.together():
            edits = edits_of(rollout)
        changed, mask = set(self._ranks.joined(edits)), edits.pop("mask", None)
        rollout = replace(made := rollout._as_made, **edits)
        computed = self._rewarded(rollout) if "scores" in changed else rollout
        rewards, rollout = computed.rewards, replace(computed, **edits)
        if changed & {"scores", "rewards"}:
            computed = self._estimated(rollout)
        if values := changed & {"values", "final_values"}:
            rollout = replace(computed, **{name: vars(rollout)[name] for name in values})
            computed = self._models.estimator.from_values(rollout, self._unpaid(rollout))
        with self._ranks.together():
            check_none_undone(edits, made, replace(computed, rewards=rewards))
        taken_out = torch.zeros_like(made.mask) if mask is None else made.mask & ~mask
        return replace(computed, **edits, mask=computed.mask & ~taken_out)

    def update(self, rollout: Rollout) -> dict[str, float]:
        """Takes one PPO step on the rollouts of all processes, and returns its metrics."""
        config, ranks, models = self.config, self._ranks, self._models
        if self._step >= config.steps:
            raise RuntimeError(f"all {config.steps} steps are taken: raise `steps` for more")
        rollout = self._with_edits(rollout)
        if not (responses := sum(ranks.gather(len(rollout.stops)))):
            raise UserValueError("the rollout has no responses")
        metrics = describe(rollout, ranks) | models.estimator.metrics(rollout)
        if models.has_reward:
            self._check_judged("score" in metrics, responses)
            self._check_paid(metrics["cut_off"], responses)

        # 5. A few gradient steps on the whole batch.
        learning_rate, beta = config.learning_rate_of(self._step + 1), self._controller.beta
        loss = BatchLoss(models, rollout, beta, ranks)
        models.adam.reset()
        for epoch in range(config.epochs):
            metrics |= models.engine.backward(loss.passes(last_epoch=epoch == config.epochs - 1))
            metrics["gradient_norm"] = models.adam.step(learning_rate)
        models.estimator.end_update(loss.episodes)
        if models.has_reward:
            metrics |= {"sampler_gap": loss.sampler_gap(), "beta": beta}
        else:
            metrics.pop("score")

        # 6. Steer beta towards the target KL.
        if config.target_kl is not None and models.has_reward and beta:
            self._controller.update(metrics["kl"], min(responses, int(config.kl_horizon)))
        self._step, self._rollouts_at_update = self._step + 1, self._rollouts
        self._awaits_iteration = False
        return {"step": self._step, **metrics, "learning_rate": learning_rate}

    @torch.no_grad()
    def evaluate(self, prompts: Sequence[Any]) -> dict[str, float]:
        """The mean scores of one response to each prompt, at `eval_temperature`.

        Every process passes all the prompts. It changes nothing in the run's own sampling.
        """
        sampler, temperature = self._sampler, self.config.eval_temperature
        if temperature is not None:
            sampler = sampler_at(temperature, self._models.policy, sampler)
        prompts = self._checked(prompts)
        with self._models.whole(reference=False):
            return evaluation(prompts, sampler, self._rewards, self._models, self._ranks)

    def divergences(self, rollout: Rollout) -> torch.Tensor:
        """Each token's divergence from the teacher under the present weights, or 0 if masked."""
        if not self._models.teacher:
            raise UserValueError("there are no divergences without a teacher")
        with self._models.whole(reference=False), self._ranks.together():
            return self._models.divergences(rollout._episodes)

    def _checked(self, prompts: Sequence[Any]) -> list[PromptLike]:
        listed = as_prompts(prompts)
        self._sampler.text.check(list(map(self._agent.for_model, listed)))
        return self._agent.prepared(listed, self._rewards)

    def _check_judged(self, any_judged: bool, episodes: int) -> None:
        """Stops a run that has nothing to learn from, as every score is None."""
        unjudged = 0 if any_judged else self._unjudged_steps + 1
        if unjudged * episodes >= _MOST_UNJUDGED or unjudged >= self.config.steps:
            raise UserValueError(
                f"the reward gave None for each of the last {unjudged * episodes} responses, so "
                "there is nothing to learn from: it must give a number for those that it judges"
            )
        self._unjudged_steps = unjudged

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
        progress = {"step": self._step, "rollouts": rollouts, "beta": self._controller.beta}
        self._models.save(Path(path), **progress, unjudged_steps=self._unjudged_steps)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Resumes from a checkpoint. Build the trainer on the run's *starting* model and config."""
        state = self._models.load(Path(path))
        self._step = state["step"]
        self._controller.beta = state["beta"]
        self._rollouts = self._rollouts_at_update = state["rollouts"]
        self._unjudged_steps = state.get("unjudged_steps", 0)

    def save_model(self, folder: str | os.PathLike[str]) -> None:
        """Saves the model, or its adapter, and the tokenizer, for transformers.

        It replaces an earlier model's files in `folder`, and leaves all others.
        """
        self._check_iterated()
        self._models.export(self._sampler.text.tokenizer, Path(folder))
