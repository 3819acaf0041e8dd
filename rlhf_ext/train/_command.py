"""`rlhf-ext train`: a whole run, from loading the models to saving the result."""

import contextlib
import dataclasses
import itertools
import random
import time
from collections.abc import Sequence
from typing import TypeVar

from rlhf_ext.train import _checkpoint, _folder, _models, _samples, _trackers
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._folder import AFTER, BEFORE, CHECKPOINT, MODEL
from rlhf_ext.train._job import Job
from rlhf_ext.train._ppo import PPOTrainer
from rlhf_ext.train._prompts import batches, hold_out
from rlhf_ext.train._rewards import Reward, imported, names_function
from rlhf_ext.train._rollout import Rollout
from rlhf_ext.train._settings import Training
from rlhf_ext.train._signals import Stop, stop_requests
from rlhf_ext.train._sources import prompts_of, reward_of
from rlhf_ext.train._text import uses_chat

_T = TypeVar("_T", bound=Training)


class Run(Job[_T]):
    """A subclass may bring its own reward, and act between the steps."""

    def make_reward(self) -> Reward:
        settings, chat = self.settings, uses_chat(self.tokenizer, self.config)
        return reward_of(settings.reward, settings.reward_label, self.ranks.device, settings, chat)

    def prepare(self, stop: Stop) -> dict[str, float]:
        """Comes before each step, and gives more metrics. It may return early if `stop` says so."""
        return {}

    def work(self) -> int:
        self._set_up()
        with stop_requests(self.ranks) as stop:
            self._train(stop)
            if signal := stop():
                return signal
        self._keep(AFTER, *self._sample_held_out())
        if self.ranks.is_main and self.settings.eval_episodes:
            before, after = (_samples.read(self.out / name) for name in (BEFORE, AFTER))
            if before and after:
                _samples.show(before, after)
        return 0

    def _set_up(self) -> None:
        settings, ranks = self.settings, self.ranks
        self.config = PPOConfig._among(dataclasses.asdict(settings))
        # Everything that can be refused quickly comes before the slow imports and downloads.
        with ranks.together():
            _trackers.check_installed(settings.log_with)
            prompts = prompts_of(settings, settings.preset)
            if settings.reward and names_function(settings.reward):
                imported(settings.reward)
        self.claim()
        self._saved_step = ranks.on_main(self._step_saved)

        with ranks.together():
            self.say(f"Training {self.model_name} on {ranks.device.type}.")
            self._seed(0)
            self.model, self.tokenizer = self.load_model()
            self.check_same("prompts", listed := prompts(self.tokenizer))
            self.prompts, self.held_out = hold_out(listed, settings.seed)
            reward = self.make_reward()
        self.trainer = PPOTrainer(self.model, self.tokenizer, reward, self.config)
        self.trainer._sampler.text.check(listed)
        if self._saved_step:
            self.trainer.load(self.out / CHECKPOINT)
            self.say(f"Resuming after step {self.trainer.step}.")
        elif settings.resume:
            self.say(f"{self.out} has no checkpoint: starting from the beginning.")

    def _step_saved(self) -> int:
        out = self.out
        step = _checkpoint.step_of(out / CHECKPOINT) if (out / CHECKPOINT).exists() else 0
        if not step and (out / MODEL).exists():
            raise ValueError(f"{out} has a trained model but no {CHECKPOINT} to resume from")
        if step > self.config.steps:
            raise ValueError(f"steps must be at least the {step} taken, got {self.config.steps}")
        return step

    def _seed(self, step: int) -> None:
        """For a reward that draws from the global generators: resumed, it draws the same."""
        from transformers import set_seed

        set_seed(random.Random(f"{self.config.seed} {step} {self.ranks.index}").getrandbits(32))

    def _train(self, stop: Stop) -> None:
        from tqdm import tqdm

        trainer, ranks, settings = self.trainer, self.ranks, self.settings
        remaining = batches(self.prompts, self.config, trainer.step, ranks)
        self.prepare(stop)
        if stop():
            return
        # A reward that fails on these leaves the folder free.
        before = self._sample_held_out() if trainer.step == 0 else ([], "")
        self.write_config()
        self._keep(BEFORE, *before)
        ranks.on_main(self._start_logging)

        self._latest: Rollout | None = None
        self._whole = trainer.step, trainer._rollouts
        try:
            with tqdm(
                initial=trainer.step, total=settings.steps, unit="step", disable=not ranks.is_main
            ) as bar:
                for prompts in remaining:
                    if not (metrics := self._step(prompts, stop)):
                        break
                    bar.set_postfix_str(
                        "score {score:.2f}, KL {kl:.2f}".format(**metrics), refresh=False
                    )
                    bar.update()
                    if trainer.step % settings.save_every == 0:
                        self._save()
        except BaseException as error:
            # The last step is worth having if it is still whole, but the cause matters more.
            if ranks.all_raised(error) and trainer._is_whole() and trainer.step == self._whole[0]:
                with contextlib.suppress(OSError):
                    self._save(with_model=True)
            raise
        self._save(with_model=True)

    def _step(self, prompts: Sequence[str], stop: Stop) -> dict[str, float] | None:
        more = self.prepare(stop)
        if stop():
            return None
        start = time.perf_counter()
        self._seed(self.trainer.step + 1)
        rollout = self.trainer.rollout(prompts)
        if stop():  # A launcher does not wait long.
            return None
        metrics = self.trainer.update(rollout) | more
        metrics["seconds"] = round(time.perf_counter() - start, 3)
        self.ranks.on_main(lambda: self._log(metrics))
        self._latest, self._whole = rollout, (self.trainer.step, self.trainer._rollouts)
        return metrics

    def _start_logging(self) -> None:
        settings, step = self.settings, self.trainer.step
        _folder.keep_metrics(self.out, step)
        described = self.facts["id"], step + 1, dataclasses.asdict(settings)
        self._track = self.stack.enter_context(
            _trackers.tracking(settings.log_with, self.out, *described)
        )

    def _log(self, metrics: dict[str, float]) -> None:
        _folder.append_metrics(self.out, metrics)
        self._track(metrics)

    def _save(self, with_model: bool = False) -> None:
        # A rollout that was dropped will be drawn again.
        step, self.trainer._rollouts = self._whole
        if self._latest is not None and step != self._saved_step:
            self.trainer.save(self.out / CHECKPOINT)
            self._saved_step = step
            self._keep(AFTER, self._responses(self._latest), f"the prompts of step {step}")
        if step and with_model:
            self.ranks.on_main(lambda: _models.export(self.model, self.tokenizer, self.out / MODEL))
            self.say(f"The model after step {step} is in {self.out / MODEL}.")

    def _responses(self, rollout: Rollout) -> list[_samples.Response]:
        return self.ranks.joined(_samples.responses_of(rollout, self.tokenizer, self.config))

    def _sample_held_out(self) -> tuple[list[_samples.Response], str]:
        self._seed(self.trainer.step)
        endless, left = itertools.cycle(self.held_out or self.prompts), self.settings.eval_episodes
        responses: list[_samples.Response] = []
        while left > 0:
            size = max(min(left, self.config.batch_size), self.ranks.count)
            prompts = self.ranks.share(list(itertools.islice(endless, size)))
            responses += self._responses(self.trainer.rollout(prompts))
            left -= size
        held_out = f"{len(self.held_out)} prompts held out"
        return responses, held_out if self.held_out else "the training prompts"

    def _keep(self, name: str, responses: list[_samples.Response], source: str) -> None:
        if responses:
            described = responses, source, self.trainer.step, self.config
            self.ranks.on_main(lambda: _samples.write(self.out / name, *described))
