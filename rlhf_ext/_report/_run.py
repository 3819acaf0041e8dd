"""What a run's folder says at this moment. The run may be going, stopped or finished."""

import functools
import itertools
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from rlhf_ext import _runs
from rlhf_ext._data import read_json
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm import SENTIMENT, short_name
from rlhf_ext._settings import NONE, read_toml


def is_a_batch(samples: Mapping[str, Any]) -> bool:
    """Whether the responses are those of a step of training."""
    return samples["source"].startswith("the prompts of step")


class RunView:
    """One run's settings, metrics and samples.

    `before` has the untrained model's responses to held-out prompts. `after` has the trained
    model's, once the run has finished. Until then it has the batch of the last checkpoint.
    """

    def __init__(self, folder: Path, name: str, colour: str) -> None:
        self.name, self.colour, self.is_going = name, colour, _runs.is_running(folder)
        config = read_toml(folder / _runs.CONFIG) if (folder / _runs.CONFIG).exists() else {}
        facts = config.pop("run", None)
        self._facts = facts if isinstance(facts, dict) else {}
        self.config: dict[str, Any] = {
            key: None if value == NONE else value for key, value in config.items()
        }
        is_starting = self.is_going and not config
        has_metrics = (folder / _runs.METRICS).is_file()
        if not (self._facts.get("command") == "train" or has_metrics or is_starting):
            raise UserValueError(f"{folder} holds no run of `train`: it has no {_runs.METRICS}")
        # The samples come first, so that the metrics are never behind them.
        self.before = _runs.read_samples(folder / _runs.BEFORE)
        self.after = _runs.read_samples(folder / _runs.AFTER)
        self.metrics = _metrics(folder)
        self.latest = self.metrics[-1] if self.metrics else {}

    @property
    def state(self) -> str:
        """Where the run is, in a few words."""
        step, steps = self.latest.get("step", 0), self.config.get("steps")
        if step and step == steps and self._has_last_samples(step) and not self.is_going:
            return f"Finished after {step} steps" if step > 1 else "Finished after 1 step"
        state, of = "Going" if self.is_going else "Stopped", f" of {steps}" if steps else ""
        if step:
            return f"{state}, after step {step}{of}"
        waits = ", collecting its first labels" if "labeler" in self.config else ""
        return f"{state}, before its first step{waits}"

    def _has_last_samples(self, step: int) -> bool:
        """Whether the run has written the samples that it writes last of all."""
        if not self.after or self.after["step"] != step:
            return False
        return not is_a_batch(self.after) or not self.config.get("eval_episodes")

    @functools.cached_property
    def has_reward(self) -> bool:
        is_named = self.config.get("reward") or "labeler" in self.config
        is_scored = "score" in self.latest or "score" in (self.before or {})
        return bool(is_named or is_scored or "teacher" not in self.config)

    @property
    def has_critic(self) -> bool:
        return (
            bool(self.config) and self.has_reward and self.config.get("advantage", "gae") == "gae"
        )

    @property
    def method(self) -> str:
        """The method's name, from the settings. Blank if there are none yet."""
        if not self.config or not self.has_reward:
            return "Distillation" if self.config else ""
        advantage, objective = self.config.get("advantage", "gae"), self.config.get("objective")
        name = "PPO" if advantage == "gae" else advantage.upper()
        if objective and objective != "ppo":
            name += f" with the {objective.upper()} loss"
        return f"{name} and distillation" if "teacher" in self.config else name

    @functools.cached_property
    def rewards(self) -> list[tuple[str, float]]:
        """The name and the weight of each reward."""
        config = self.config
        if "labeler" in config:  # No two runs learn the same.
            return [(f"learned in {self.name}, from {config['labeler']}", 1)]
        names = config.get("reward") or []
        names = [names] if isinstance(names, str) else names
        if not names and not any(map(config.get, ("environment", "teacher"))):
            names = [SENTIMENT] if config else []
        label = config.get("reward_label", "positive").casefold()
        if label != "positive":
            names = [x if _runs.names_function(x) else f"{x} ({label})" for x in names]
        # An environment may have a reward of its own, which comes last.
        names = [*names, config["environment"]] if "environment" in config else names
        weights = itertools.chain(config.get("reward_weights") or (), itertools.repeat(1))
        return list(zip(names, weights, strict=False)) if self.has_reward else []

    def basis_of(self, metric: str) -> dict[str, Hashable]:
        """What two runs must share for their values of `metric` to compare."""
        kind, _, name = metric.rpartition("/")
        basis: dict[str, Hashable] = {}
        if name == "divergence":
            basis["teachers"] = self.config.get("teacher")
            basis["divergences"] = self.config.get("divergence")
        elif name == "score":
            basis["rewards"] = frozenset(reward for reward in self.rewards if reward[1])
        elif kind:
            own = (x for x, _ in self.rewards if short_name(x).partition(" (")[0] == name)
            basis["rewards"] = frozenset(own)
        else:
            return {}
        if kind != "eval":
            return basis | {"prompts": self._facts.get("prompts_sha256")}
        prompts = self._facts.get("eval_prompts_sha256") or self.config.get("eval_prompts")
        temperature = self.config.get("eval_temperature")
        temperature = self.config.get("temperature") if temperature is None else temperature
        return basis | {"prompts": prompts, "temperatures": temperature}

    @property
    def is_paired(self) -> bool:
        """Whether `before` and `after` are responses to the same prompts."""
        if not (self.before and self.after) or self.before["source"] != self.after["source"]:
            return False
        # Only this source does not say how many prompts, which a resumed run may have changed.
        is_counted = self.before["source"] != "the training prompts"
        return is_counted or self.before["count"] == self.after["count"]

    @property
    def has_two_scales(self) -> bool:
        """Whether `before` and `after` are scored by different reward models."""
        if not (self.before and self.after):
            return False
        # Older files do not say which reward model scored them.
        last = self.latest.get("reward_round", 0)
        return self.before.get("reward_round", 0) != self.after.get("reward_round", last)

    @functools.cached_property
    def evaluations(self) -> list[dict[str, Any]]:
        """The figures on `eval_prompts`, from step 0 on if those settings are the same as then."""
        later = [row for row in self.metrics if any(key.startswith("eval/") for key in row)]
        first, then = ((self.before or {}).get(key, {}) for key in ("evaluation", "evaluated_with"))
        is_same = all((self.config | self._facts).get(key) == value for key, value in then.items())
        # The model that a run begins with is scored by its first reward model.
        is_same &= not (later and later[-1].get("reward_round"))
        return [{"step": 0, **first}, *later] if first and is_same else later


def _metrics(folder: Path) -> list[dict[str, Any]]:
    """Each step's metrics, with the number of labels of all kinds."""
    rows = _runs.read_metrics(folder)
    for row in rows:
        if counts := [
            n for key, n in row.items() if key.startswith("labels_") and key != "labels_due"
        ]:
            row["labels"] = sum(counts)
    # Earlier releases logged no count with the accuracy, but the last model's summary has one.
    bare = [row for row in rows if "reward_accuracy" in row and "reward_held_out" not in row]
    if bare and (path := folder / "reward" / _runs.SUMMARY).exists():
        summary = read_json(path)
        for row in bare:
            if row.get("reward_round") == summary.get("round") and summary.get("held_out"):
                row["reward_held_out"] = summary["held_out"]
    return rows
