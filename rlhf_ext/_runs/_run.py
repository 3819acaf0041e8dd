"""A run in progress: its locked folder, its saved settings and the digests of its data."""

import contextlib
import json
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf_ext._data import HoldOut, SeededSplit, write_text
from rlhf_ext._errors import UserValueError
from rlhf_ext._runs._checkpoint import fingerprint
from rlhf_ext._runs._digests import digests_of, may_read_differently
from rlhf_ext._runs._folder import CONFIG, SUMMARY, check_unused
from rlhf_ext._runs._locks import locked
from rlhf_ext._runs._ranks import Ranks
from rlhf_ext._settings import CommandSettings, from_toml, migrated, read_toml, to_toml


def saved_facts(folder: Path) -> dict[str, str]:
    """The `facts` of the run in `folder`. Empty if it holds none."""
    path = folder / CONFIG
    facts = read_toml(path).get("run") if path.exists() else None
    return facts if isinstance(facts, dict) else {}


def hold_out_of(facts: Mapping[str, str], share: float, seed: int) -> HoldOut:
    """The rule by which the run with these facts holds prompts out. A new run may have none yet."""
    return SeededSplit(share, seed) if facts and "held_out_by" not in facts else HoldOut(share)


def saved_settings(kind: type[CommandSettings], folder: Path) -> dict[str, Any]:
    """Reads the settings of the run in `folder` as flat values. It must be of this command."""
    if saved_facts(folder).get("command") != kind.command:
        raise UserValueError(f"{folder} holds no run of `rlhf-ext {kind.command}`")
    return migrated(from_toml(kind, folder / CONFIG), kind.command)


@dataclass(frozen=True)
class Run:
    """A folder that this run has claimed. All ranks call its methods, and the first writes."""

    settings: CommandSettings
    ranks: Ranks
    out: Path
    facts: dict[str, str]  # Saved with the settings: the command, an id, and the data's digests.
    stored: Mapping[str, Any]  # A resumed run's config.toml, as it was found. Empty for a new run.

    def check_same(self, what: str, data: Iterable[Any], source: str | None = None) -> None:
        """Refuses to resume on other data, in which the saved place would mean nothing.

        `source` names what the data were read from. If an earlier release began the run and may
        have read that differently, the run warns, and goes on with the data as they read today.
        """
        items = list(data)
        today = digests_of(what, items)
        names = f"{what}_sha256", f"{what}_fields_sha256"
        then = {name: self.facts[name] for name in names if name in self.facts}
        for name in then.keys() - today.keys():  # The others keep their places in config.toml.
            del self.facts[name]
        self.facts.update(today)
        if not then or then == today:
            return
        if not (source and may_read_differently(self.stored, Path(source), items)):
            raise UserValueError(f"the {what} are not those that the run in {self.out} began with")
        warnings.warn(
            f"The {what} read differently than when an earlier release began the run in "
            f"{self.out}. It goes on with them as they read now, and cannot check that {source} "
            "is unchanged.",
            stacklevel=1,
        )

    def check_same_weights(self, **models: Any) -> None:
        """Refuses to resume if a model's weights have changed. Each keyword names its flag."""
        for flag, model in models.items():
            if model is not None:
                digest = fingerprint(model.parameters())
                if self.facts.setdefault(f"{flag}_weights", digest) != digest:
                    raise UserValueError(
                        f"the weights of --{flag} are not those that the run in {self.out} began "
                        "with: restore them, or choose another --out"
                    )

    def is_finished(self) -> bool:
        """Whether the run has its summary, which a command writes last. If so, tells the user."""
        if finished := self.ranks.on_main((self.out / SUMMARY).exists):
            self.ranks.say(f"The run in {self.out} is finished: see {SUMMARY}.")
        return finished

    def write(self, name: str, text: str) -> None:
        """Writes a file in the folder, whole or not at all."""
        self.ranks.on_main(lambda: write_text(self.out / name, text))

    def write_config(self) -> None:
        """Saves the settings. From here on the folder holds a run."""
        self.write(CONFIG, to_toml(self.settings, **self.facts))

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Saves the results, which marks the run as finished."""
        self.write(SUMMARY, json.dumps(summary, indent=2) + "\n")


@contextlib.contextmanager
def claimed(settings: CommandSettings, ranks: Ranks, files: Iterable[str] = ()) -> Iterator[Run]:
    """Locks the run's folder, and refuses one that holds another run.

    `files` are what the command keeps there beyond the usual.
    """
    out, resume = Path(settings.run.out), settings.run.resume
    with contextlib.ExitStack() as stack:

        def stored_config() -> dict[str, Any]:
            stack.enter_context(locked(out))
            if resume and (out / CONFIG).exists():
                return read_toml(out / CONFIG)
            check_unused(out, files, "" if resume else ", or add --resume")
            return {}

        def new_facts() -> dict[str, str]:
            return {"command": settings.command, "id": uuid.uuid4().hex, "held_out_by": "prompt"}

        stored = ranks.on_main(stored_config)
        facts = dict(stored["run"]) if stored else ranks.on_main(new_facts)
        yield Run(settings, ranks, out, facts, stored)
