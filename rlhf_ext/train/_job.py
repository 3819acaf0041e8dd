"""What the commands that run a model share: the folder, the saved settings and the processes."""

import contextlib
import dataclasses
import hashlib
import json
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from rlhf_ext.train import _folder, _models, _options
from rlhf_ext.train._files import write_text
from rlhf_ext.train._folder import CONFIG, SUMMARY
from rlhf_ext.train._ranks import Ranks
from rlhf_ext.train._settings import Command

_S = TypeVar("_S", bound=Command)


def saved_settings(kind: type[Command], folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    facts = _options.read_toml(path).get("run") if path.exists() else None
    if not isinstance(facts, dict) or facts.get("command") != kind._command:
        raise ValueError(f"{folder} holds no run of `rlhf-ext {kind._command}`")
    return _options.from_toml(kind, path)


def settings_of(kind: type[_S], given: dict[str, Any]) -> _S:
    """When resuming, what the user did not give comes from the run's own file."""
    out = Path(given["out"])
    if not given.get("resume") or not (out / CONFIG).exists():
        return _options.built(kind, given)
    saved = saved_settings(kind, out)
    settings = _options.built(kind, saved | given)
    settings._check_continues(dataclasses.asdict(_options.built(kind, saved)))
    return settings


class Job(Generic[_S]):
    files: ClassVar[tuple[str, ...]] = ()  # What it keeps in the folder beyond the usual.

    def __init__(self, settings: _S) -> None:
        self.ranks, self.out = Ranks(), Path(settings.out)
        self.model_name = settings.model or _models.default_model(self.ranks.device)
        self.settings = dataclasses.replace(settings, model=self.model_name)
        self.stack = contextlib.ExitStack()

    def work(self) -> int:
        """Returns the signal that stopped it, or 0."""
        raise NotImplementedError

    def __call__(self) -> int:
        """The exit status."""
        with self.stack:
            if not self.ranks.is_main:
                self.stack.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore")
            try:
                signal = self.work()
            except BaseException as error:
                if not self.ranks.all_raised(error):
                    self.ranks.abandon()
                raise
            if signal:
                self.say("Stopped. To go on, add --resume.")
                return 128 + signal
            return 0

    def say(self, text: str) -> None:
        if self.ranks.is_main:
            print(text, flush=True)

    def claim(self) -> None:
        """Locks the folder, and refuses one that holds another run."""

        def facts() -> dict[str, str]:
            out, resume = self.out, self.settings.resume
            self.stack.enter_context(_folder.locked(out))
            if resume and (out / CONFIG).exists():
                return _options.read_toml(out / CONFIG)["run"]
            _folder.check_unused(out, self.files, "" if resume else ", or add --resume")
            return {"command": self.settings._command, "id": uuid.uuid4().hex}

        self.facts = self.ranks.on_main(facts)

    def check_same(self, what: str, data: Iterable[Any]) -> None:
        """The place in the data means nothing if they have changed."""
        digest = hashlib.sha256(json.dumps(list(data)).encode()).hexdigest()
        if self.facts.setdefault(f"{what}_sha256", digest) != digest:
            raise ValueError(f"the {what} are not those that the run in {self.out} began with")

    def is_finished(self) -> bool:
        """For a job that writes its summary last."""
        if finished := self.ranks.on_main((self.out / SUMMARY).exists):
            self.say(f"The run in {self.out} is finished: see {SUMMARY}.")
        return finished

    def load_model(self, name: str | None = None) -> tuple[Any, Any]:
        return _models.load("AutoModelForCausalLM", name or self.model_name, self.ranks.device)

    def write(self, name: str, text: str) -> None:
        self.ranks.on_main(lambda: write_text(self.out / name, text))

    def write_config(self) -> None:
        """From here on the folder holds a run."""
        self.write(CONFIG, _options.to_toml(self.settings, **self.facts))
