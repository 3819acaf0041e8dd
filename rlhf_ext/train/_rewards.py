"""Rewards: checking the scores of any, and those that the command line can name."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Reward = Callable[[list[str], list[str]], Tensor | Sequence[float]]

_FUNCTION = re.compile(r"(.+\.py|[\w.]+):([\w.]+)")


def scores_of(reward: Reward, prompts: list[str], responses: list[str]) -> Tensor:
    given = reward(list(prompts), list(responses))
    try:
        scores = torch.as_tensor(given, dtype=torch.float32).detach().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"the reward must return numbers, got {given!r:.80}") from error
    if scores.shape != (len(responses),):
        raise ValueError(
            f"the reward must return one score per response, shape [{len(responses)}], "
            f"got {list(scores.shape)}"
        )
    if not scores.isfinite().all():
        row = int(scores.isfinite().int().argmin())
        raise ValueError(
            f"the reward must be finite, got {scores[row].item()} for {responses[row]!r}"
        )
    return scores


def names_function(name: str) -> bool:
    return bool(_FUNCTION.fullmatch(name)) and not Path(name).is_dir()


def _failure(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def _module(source: str) -> Any:
    is_file = source.endswith(".py")
    path = Path(source).resolve()
    # As `python -m` and `python FILE` would have it. An installed command has neither.
    if (home := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.insert(0, home)
    if not is_file:
        return importlib.import_module(source)
    # Under a name of its own, or a file called math.py would be Python's.
    if (name := str(path).replace(".", "_")) not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def imported(name: str) -> Callable[..., Any]:
    """The function `module:function` or `file.py:function`. Its errors say whose they are."""
    source, _, attributes = name.rpartition(":")
    try:
        function = _module(source)
        for attribute in attributes.split("."):
            function = getattr(function, attribute)
    except (ImportError, AttributeError, SyntaxError, FileNotFoundError) as error:
        raise ValueError(f"could not import {name}: {error}") from error
    except Exception as error:
        raise ValueError(f"could not import {name}: {_failure(error)}") from error
    if not callable(function):
        raise ValueError(f"{name} must be a function, got {type(function).__name__}")

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise ValueError(f"{name} raised {_failure(error)}") from error

    return call


def function_reward(name: str) -> Reward:
    function = imported(name)

    def reward(prompts: list[str], responses: list[str]) -> Tensor:
        try:
            return scores_of(function, prompts, responses)
        except TypeError as error:  # To the command line, this too is bad input.
            raise ValueError(str(error)) from error

    return reward
