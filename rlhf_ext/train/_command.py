"""`rlhf-ext train`: a whole run, from loading the models to saving the result."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import random
import time
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from rlhf_ext.train import _checkpoint, _folder, _models, _options, _samples, _trackers
from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._files import write_text
from rlhf_ext.train._folder import AFTER, BEFORE, CHECKPOINT, CONFIG, MODEL
from rlhf_ext.train._ppo import PPOTrainer
from rlhf_ext.train._prompts import batches, hold_out
from rlhf_ext.train._ranks import Ranks
from rlhf_ext.train._rewards import Reward, imported, names_function
from rlhf_ext.train._rollout import Rollout
from rlhf_ext.train._settings import Training
from rlhf_ext.train._signals import stop_requests
from rlhf_ext.train._sources import prompts_of, reward_of
from rlhf_ext.train._text import uses_chat

_T = TypeVar("_T", bound=Training)


def settings_of(kind: type[_T], given: dict[str, Any]) -> _T:
    """When resuming, what the user did not give comes from the run's own file."""
    path = Path(given["out"]) / CONFIG
    if not given.get("resume") or not path.exists():
        return _options.built(kind, given)
    if "run" not in _options.read_toml(path):
        raise ValueError(f"{path.parent} holds no run of `rlhf-ext train`: choose another --out")
    saved = _options.from_toml(kind, path)
    settings = _options.built(kind, saved | given)
    settings._check_continues(dataclasses.asdict(_options.built(kind, saved)))
    return settings


class Run:
    """A subclass may bring its own reward, and act between the steps."""

    files: tuple[str, ...] = ()  # What else it keeps in the folder.

    def __init__(self, settings: Training) -> None:
        self.ranks = Ranks()
        name = settings.model or _models.default_model(self.ranks.device)
        self.settings, self.out = dataclasses.replace(settings, model=name), Path(settings.out)
        self.config = PPOConfig._among(dataclasses.asdict(settings))

    def make_reward(self) -> Reward:
        settings, chat = self.settings, uses_chat(self.tokenizer, self.config)
        return reward_of(settings.reward, settings.reward_label, self.ranks.device, settings, chat)

    def prepare(self, stop: Callable[[], int]) -> dict[str, float]:
        """Comes before each step, and gives more metrics. It may return early if `stop` says so."""
        return {}

    def say(self, text: str) -> None:
        if self.ranks.is_main:
            print(text, flush=True)

    def __call__(self) -> int:
        """The exit status."""
        with contextlib.ExitStack() as self._stack:
            if not self.ranks.is_main:
                self._stack.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore")
            self._set_up()
            with stop_requests(self.ranks) as stop:
                self._train(stop)
                if number := stop():
                    self.say(f"Stopped after step {self.trainer.step}. To go on, add --resume.")
                    return 128 + number
            self._keep(AFTER, *self._sample_held_out())
        if self.ranks.is_main and self.settings.eval_episodes:
            before, after = (_samples.read(self.out / name) for name in (BEFORE, AFTER))
            if before and after:
                _samples.show(before, after)
        return 0

    def _set_up(self) -> None:
        settings, ranks = self.settings, self.ranks
        # Everything that can be refused quickly comes before the slow imports and downloads.
        with ranks.together():
            _trackers.check_installed(settings.log_with)
            prompts = prompts_of(settings, settings.preset)
            if settings.reward and names_function(settings.reward):
                imported(settings.reward)
        self._facts, self._saved_step = ranks.on_main(self._claim)

        with ranks.together():
            self.say(f"Training {settings.model} on {ranks.device.type}.")
            self._seed(0)
            self.model, self.tokenizer = _models.load(
                "AutoModelForCausalLM", str(settings.model), ranks.device
            )
            listed = prompts(self.tokenizer)
            digest = hashlib.sha256(json.dumps(listed).encode()).hexdigest()
            if self._facts.setdefault("prompts_sha256", digest) != digest:
                raise ValueError(f"the prompts are not those that the run in {self.out} began with")
            self.prompts, self.held_out = hold_out(listed, settings.seed)
            reward = self.make_reward()
        self.trainer = PPOTrainer(self.model, self.tokenizer, reward, self.config)
        self.trainer._sampler.text.check(listed)
        if self._saved_step is not None:
            self.trainer.load(self.out / CHECKPOINT)
            self.say(f"Resuming after step {self.trainer.step}.")
        elif settings.resume:
            self.say(f"{self.out} has no checkpoint: starting from the beginning.")

    def _claim(self) -> tuple[dict[str, str], int | None]:
        """What is known of the run in the folder, and its checkpoint's step."""
        out = self.out
        self._stack.enter_context(_folder.locked(out))
        if not (self.settings.resume and (out / CONFIG).exists()):
            _folder.check_unused(out, self.files, ", or add --resume" * (not self.settings.resume))
            return {"id": uuid.uuid4().hex}, None
        step = _checkpoint.step_of(out / CHECKPOINT) if (out / CHECKPOINT).exists() else None
        if step is None and (out / MODEL).exists():
            raise ValueError(f"{out} has a trained model but no {CHECKPOINT} to resume from")
        if (step or 0) > self.config.steps:
            raise ValueError(f"steps must be at least the {step} taken, got {self.config.steps}")
        return _options.read_toml(out / CONFIG)["run"], step

    def write_config(self) -> None:
        """From here on the folder holds a run."""
        text = _options.to_toml(self.settings, **self._facts)
        self.ranks.on_main(lambda: write_text(self.out / CONFIG, text))

    def _seed(self, step: int) -> None:
        """For a reward that draws from the global generators: resumed, it draws the same."""
        from transformers import set_seed

        set_seed(random.Random(f"{self.config.seed} {step} {self.ranks.index}").getrandbits(32))

    def _train(self, stop: Callable[[], int]) -> None:
        from tqdm import tqdm

        trainer, ranks, settings = self.trainer, self.ranks, self.settings
        remaining = batches(self.prompts, self.config, trainer.step, ranks)
        self.prepare(stop)
        if stop():
            return
        if self._saved_step is None:
            before = self._sample_held_out()  # A reward that fails here leaves the folder free.
            self.write_config()
            self._keep(BEFORE, *before)
        else:
            self.write_config()
        ranks.on_main(self._start_logging)

        rollout = None
        with tqdm(
            initial=trainer.step, total=settings.steps, unit="step", disable=not ranks.is_main
        ) as bar:
            for prompts in remaining:
                try:
                    more = self.prepare(stop)
                    if stop():
                        break
                    start = time.perf_counter()
                    self._seed(trainer.step + 1)
                    rollout = trainer.rollout(prompts)
                except Exception:
                    # The last step is whole, and worth having. The cause matters more.
                    with contextlib.suppress(OSError):
                        self._save(rollout, with_model=True)
                    raise
                metrics = trainer.update(rollout) | more
                metrics["seconds"] = round(time.perf_counter() - start, 3)
                ranks.on_main(lambda: self._log(metrics))  # noqa: B023
                bar.set_postfix_str(
                    "score {score:.2f}, KL {kl:.2f}".format(**metrics), refresh=False
                )
                bar.update()
                if trainer.step % settings.save_every == 0:
                    self._save(rollout)
        self._save(rollout, with_model=True)

    def _start_logging(self) -> None:
        settings, step = self.settings, self.trainer.step
        _folder.keep_metrics(self.out, step)
        described = self._facts["id"], step + 1, dataclasses.asdict(settings)
        self._track = self._stack.enter_context(
            _trackers.tracking(settings.log_with, self.out, *described)
        )

    def _log(self, metrics: dict[str, float]) -> None:
        _folder.append_metrics(self.out, metrics)
        self._track(metrics)

    def _save(self, latest: Rollout | None, with_model: bool = False) -> None:
        step = self.trainer.step
        if step and step != self._saved_step:
            self.trainer.save(self.out / CHECKPOINT)
            self._saved_step = step
            assert latest is not None
            self._keep(AFTER, self._responses(latest), f"the prompts of step {step}")
        if step and with_model:
            self.ranks.on_main(lambda: _models.export(self.model, self.tokenizer, self.out / MODEL))
            self.say(
                f"The model is in {self.out / MODEL}. To see the run: rlhf-ext report {self.out}"
            )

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
