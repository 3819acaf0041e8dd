"""What the commands that run a model share: their start, and what they show and check."""

import argparse
import itertools
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rlhf_ext._data import PromptLike
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm import Rewards, default_model
from rlhf_ext._runs import (
    CONFIG,
    Ranks,
    StoppedError,
    blame_of,
    saved_settings,
    without_launcher_config,
)
from rlhf_ext._settings import (
    CommandSettings,
    SamplingSettings,
    check_continues,
    flattened,
    given_values,
)

_C = TypeVar("_C", bound=CommandSettings)
_SHOWN = 400  # Characters at each end of a long example.


def printable(text: str) -> str:
    """Escapes `text` to one line, with no control characters or any that stdout cannot encode."""
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def say_example(
    ranks: Ranks, tokenizer: Any, title: str, *parts: tuple[str, Sequence[int]]
) -> None:
    """Shows the user what the model will see: each part's tokens, as text."""
    ranks.say(f"{title}, as the model sees it:")
    for name, ids in parts:
        text = printable(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
        text = text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} [...] {text[-_SHOWN:]}"
        ranks.say(f'  {name}: "{text}"')


def models_in(rewards: Rewards | None) -> dict[str, Any]:
    """The models of the rewards that are classifiers, under the names that a run keeps them by."""
    models = [classifier.model for classifier in rewards.classifiers] if rewards else []
    return {"reward" + f"_{at + 1}" * bool(at): model for at, model in enumerate(models)}


def check_readable(
    rewards: Rewards | None, prompts: Sequence[PromptLike], task: SamplingSettings
) -> None:
    """Refuses prompts that a classifier would cut, unless cutting was asked for."""
    if rewards and task.strict and task.max_prompt_tokens is None:
        for classifier, (index, prompt) in itertools.product(
            rewards.classifiers, enumerate(prompts)
        ):
            classifier.check_fits(prompt, index, room=task.max_response_tokens)


def run_command(
    kind: type[_C],
    work: Callable[[_C, Ranks], int],
    args: argparse.Namespace,
    completed: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> int:
    """Runs a command that has settings and a run's folder, and returns its exit status.

    `work` returns the signal that stopped it, or 0. `completed` may add to what the user gave.
    """
    with without_launcher_config():
        return _execute(work, _settings_of(kind, completed(given_values(kind, args))))


def _settings_of(kind: type[_C], given: dict[str, Any]) -> _C:
    """Builds a run's settings. On resuming, those not given come from the run's saved file."""
    out = Path(given["out"])
    resumes = given.get("resume") and (out / CONFIG).exists()
    saved = saved_settings(kind, out) if resumes else {}
    values = saved | given | ({"format": saved["format"]} if saved else {})
    settings = kind.of(values | {"model": values.get("model") or default_model()})
    if resumes:
        check_continues(settings, flattened(kind.of(saved)))
    return settings


def _execute(work: Callable[[_C, Ranks], int], settings: _C) -> int:
    """Runs `work` in this process, and returns the exit status."""
    ranks = Ranks()
    with warnings.catch_warnings():
        if not ranks.is_main:
            warnings.simplefilter("ignore")
        try:
            signal = work(settings, ranks)
        except BaseException as error:
            if not ranks.all_raised(error):
                ranks.abandon()
            if blame := blame_of(error):
                raise UserValueError(blame) from error
            if not isinstance(error, StoppedError):
                raise
            signal = error.signal
    if signal:
        ranks.say("Stopped. To go on, add --resume.")
    return signal and 128 + signal
