"""Calling one reward function: the arguments that it names, and the check of its scores."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._data import Prompt, place_of, turn, turns_of
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext._runs import users_code

# Gives a score, or None, for each response. Its parameters' names say what it is called with.
Reward = Callable[..., Tensor | Sequence[float | None]]
_OF_TRL = ("completions", "completion_ids")
_BATCH = ("prompts", "responses", *_OF_TRL)


class Call:
    """How the function `reward` is called. Messages call it `name`."""

    def __init__(self, reward: Reward, name: str) -> None:
        if not callable(reward):
            raise UserTypeError(f"{name} must be callable, got {type(reward).__name__}")
        self.reward, self._name, inner = reward, name, inspect.unwrap(reward)
        try:
            signature = inspect.signature(
                inner.forward if isinstance(inner, torch.nn.Module) else reward
            )
        except ValueError:  # Some built-in functions have none.
            signature = inspect.signature(lambda *_: None)
        self._parameters = signature.parameters
        self._as_trl = bool({*_OF_TRL} & {*self._parameters})
        self._by_name = self._as_trl or "responses" in self._parameters
        try:
            # With no name for the responses, the first two are the prompts and the responses.
            self._leading = () if self._by_name else signature.bind_partial([], []).arguments
        except TypeError as error:
            raise UserTypeError(f"{name} must take prompts and responses: {error}") from error

    def _sources(self, columns: Sequence[str]) -> dict[str, str]:
        """For each keyword of the call, the column or the part of the batch that it gets."""
        sources: dict[str, str] = {}
        for at, (name, parameter) in enumerate(self._parameters.items()):
            alike = [column for column in columns if column.strip().casefold() == name.casefold()]
            if parameter.kind is parameter.VAR_KEYWORD:
                rest = [*columns, *["prompts", *_OF_TRL] * self._as_trl]
                sources |= {x: x for x in rest if x not in self._parameters}
            elif name in self._leading or parameter.kind is parameter.VAR_POSITIONAL:
                continue
            elif name in _BATCH or alike:
                sources[name] = name if name in _BATCH else alike[0]
            elif at == 0 and "prompts" not in self._parameters:
                sources[name] = "prompts"
            elif parameter.default is parameter.empty:
                raise UserValueError(
                    f"{self._name} takes {name}, but the prompts have no such column. Their other "
                    f"columns are: {', '.join(columns) or 'none'}"
                )
        return sources

    def columns(self, prompts: Sequence[str]) -> dict[str, list[Any]]:
        """The columns that it takes, by its names for them. A row that lacks one has None."""
        rows = _rows(prompts)
        sources = self._sources(_names(rows)).items()
        return {name: [row.get(x) for row in rows] for name, x in sources if x not in _BATCH}

    def __call__(self, prompts: list[str], responses: list[str], ids: Callable[[], Any]) -> Tensor:
        """Returns a score for each response, and NaN for None. `ids` gives their token ids."""
        rows, shown = _rows(prompts), [self._shown(prompt) for prompt in prompts]
        replies = zip(shown, responses, strict=True)
        batch: dict[str, Callable[[], Any]] = {
            "prompts": lambda: shown,
            "responses": lambda: list(responses),
            "completions": lambda: [
                x if isinstance(p, str) else [turn("assistant", x)] for p, x in replies
            ],
            "completion_ids": lambda: copy.deepcopy(ids()),
        }
        keywords = {
            name: batch[source]() if source in batch else [row.get(source) for row in rows]
            for name, source in self._sources(_names(rows)).items()
        }
        only = [
            n for n, p in self._parameters.items() if p.kind is p.POSITIONAL_ONLY and n in keywords
        ]
        leading = [] if self._by_name else [shown, list(responses)]
        with users_code(self._name):
            given: Any = self.reward(*leading, *[keywords.pop(name) for name in only], **keywords)
            given = asyncio.run(given) if inspect.iscoroutine(given) else given
        return self._checked(given, prompts, responses)

    def _shown(self, prompt: str) -> Any:
        """The prompt as the function gets it: a copy, as it may change what it gets."""
        if not isinstance(prompt, Prompt) or getattr(self.reward, "reads_conversations", False):
            return prompt
        as_messages = self._as_trl and prompt.as_messages
        return copy.deepcopy(turns_of(prompt) if as_messages else prompt.given)

    def _checked(self, given: Any, prompts: list[str], responses: list[str]) -> Tensor:
        try:
            listed = given.tolist() if hasattr(given, "tolist") else list(given)
            numbers = [math.nan if x is None else x for x in listed]
            scores = torch.as_tensor(numbers, dtype=torch.float32)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserTypeError(f"{self._name} must return numbers, got {given!r:.80}") from error
        if scores.shape != (len(responses),) or isinstance(given, dict):
            raise UserValueError(
                f"{self._name} must return one score per response, shape [{len(responses)}], "
                f"got {'a dict' if isinstance(given, dict) else list(scores.shape)}"
            )
        for row in (~scores.isfinite()).nonzero().flatten().tolist():
            if listed[row] is not None:
                raise UserValueError(
                    f"{self._name} must be finite, got {scores[row].item()} in row {row}, for "
                    f"{responses[row]!r:.200} to {place_of(prompts[row])}"
                )
        return scores


def _rows(prompts: Sequence[str]) -> list[Any]:
    return [getattr(prompt, "columns", {}) for prompt in prompts]


def _names(rows: list[Any]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row if isinstance(name, str)))
