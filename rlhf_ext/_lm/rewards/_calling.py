"""Calling one reward function: the arguments that it names, and the check of its scores."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._data import Prompt, PromptLike, columns_of, place_of, turns_of
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext._lm.generation._completion import Completion
from rlhf_ext._runs import on_event_loop, users_code

# Gives a score, or None, for each response. Its parameters' names say what it is called with.
Reward = Callable[..., Tensor | Sequence[float | None]]
_OF_TRL = ("completions", "completion_ids")
_BATCH = ("prompts", "responses", *_OF_TRL)


class Call:
    """A reward function, called with the arguments that it names. Errors call it `name`.

    Args:
        with_environments: it may also name `environments`, as in TRL.
    """

    def __init__(self, reward: Reward, name: str, with_environments: bool = False) -> None:
        self._extras = ("environments",) if with_environments else ()
        if not callable(reward):
            raise UserTypeError(f"{name} must be callable, got {type(reward).__name__}")
        self.reward, self._name, inner = reward, name, inspect.unwrap(reward)
        try:
            signature = inspect.signature(
                inner.forward if isinstance(inner, torch.nn.Module) else reward
            )
        except ValueError:  # Some built-in functions have none.
            signature = inspect.signature(lambda *_: None)
        self._parameters = named = signature.parameters
        self._as_trl = bool({*_OF_TRL} & {*named})
        self._by_name = self._as_trl or bool({"responses", *self._extras} & {*named})
        try:
            # With no name for the responses, the first two are the prompts and the responses.
            self._leading = () if self._by_name else signature.bind_partial([], []).arguments
        except TypeError as error:
            raise UserTypeError(f"{name} must take prompts and responses: {error}") from error
        if any(named[x].kind is Parameter.VAR_POSITIONAL for x in [*named][:1]) and _hides(reward):
            raise UserTypeError(
                f"{name} hides the signature of a function that takes completions: "
                "put functools.wraps on the wrapper"
            )

    def _sources(
        self, prompts: Sequence[PromptLike]
    ) -> tuple[dict[str, str], dict[str, list[Any]]]:
        """By its keywords: the names of the batch's parts that it gets, and its columns' cells."""
        rows = [columns_of(prompt) for prompt in prompts]
        columns = list(dict.fromkeys(name for row in rows for name in row if isinstance(name, str)))
        named, parts, cells = self._parameters, dict[str, str](), dict[str, str]()
        takes_all = any(x.kind is Parameter.VAR_KEYWORD for x in named.values())
        for at, (name, parameter) in enumerate(named.items()):
            alike = [column for column in columns if column.strip().casefold() == name.casefold()]
            if parameter.kind is Parameter.VAR_KEYWORD:
                usual = "prompts", *_OF_TRL, *self._extras
                parts |= {x: x for x in usual if self._as_trl and x not in named}
                cells |= {x: x for x in columns if x not in named and x not in parts}
            elif name in self._leading or parameter.kind is Parameter.VAR_POSITIONAL:
                continue
            elif name in _BATCH and alike and at > 1:
                raise UserValueError(
                    f"{self._name} takes {name}, which is both a column and the batch's own: "
                    "rename the column"
                )
            elif name in (*_BATCH, *self._extras):
                parts[name] = name
            elif alike:
                cells[name] = alike[0]
            elif at == 0 and "prompts" not in named and not (self._as_trl and takes_all):
                parts[name] = "prompts"
            elif parameter.default is Parameter.empty:
                raise UserValueError(
                    f"{self._name} takes {name}, but the prompts have no such column. Their other "
                    f"columns are: {', '.join(columns) or 'none'}"
                )
        return parts, {name: [row.get(x) for row in rows] for name, x in cells.items()}

    def columns(self, prompts: Sequence[PromptLike]) -> dict[str, list[Any]]:
        """The columns that it takes, by its names for them. A row that lacks one has None."""
        return self._sources(prompts)[1]

    def __call__(self, prompts: Sequence[PromptLike], completions: Sequence[Completion]) -> Tensor:
        """Returns a score for each response, in float64, and NaN for None.

        The function gets its own copy of everything, for each response, as it may change it.
        """
        shown = [self._shown(prompt) for prompt in prompts]
        responses = [completion.text for completion in completions]
        batch: dict[str, Callable[[], Any]] = {
            "prompts": lambda: shown,
            "responses": lambda: list(map(self._response, completions)),
            "completions": lambda: [
                one.text if isinstance(prompt, str) and not one.outcome else copied(one.messages)
                for prompt, one in zip(shown, completions, strict=True)
            ],
            "completion_ids": lambda: [_sampled_ids(one) for one in completions],
            "environments": lambda: [
                one.outcome and one.outcome.environment for one in completions
            ],
        }
        parts, columns = self._sources(prompts)
        keywords = copied(columns) | {name: batch[part]() for name, part in parts.items()}
        leading = [] if self._by_name else [shown, list(responses)]
        leading += [keywords.pop(name) for name in self._positional() if name in keywords]
        with users_code(self._name):
            given: Any = self.reward(*leading, **keywords)
            if inspect.iscoroutine(given):
                given = on_event_loop(given).result()
        return checked_scores(self._name, given, prompts, responses)

    def _response(self, completion: Completion) -> PromptLike:
        """The response's text. A classifier of chats gets an episode's turns, for its template."""
        reads_turns = getattr(self.reward, "reads_conversations", False) and completion.outcome
        is_chat = reads_turns and getattr(self.reward, "chat", False)
        return Prompt(completion.messages) if is_chat else completion.text

    def _positional(self) -> list[str]:
        """The named parameters that go by position: a decorator may take the usual two only so."""
        names = [n for n, x in self._parameters.items() if x.kind <= x.POSITIONAL_OR_KEYWORD]
        only = [n for n in names if self._parameters[n].kind is Parameter.POSITIONAL_ONLY]
        return max(only, names[:2] if names[:2] == ["prompts", "responses"] else [], key=len)

    def _shown(self, prompt: PromptLike) -> Any:
        """The prompt as the function gets it."""
        if not isinstance(prompt, Prompt) or getattr(self.reward, "reads_conversations", False):
            return prompt
        if self._as_trl and prompt.as_messages:
            return copied(turns_of(prompt))
        return prompt.text if prompt.given is None else copied(prompt.given)


def checked_scores(
    name: str, given: Any, prompts: Sequence[PromptLike], responses: list[str]
) -> Tensor:
    """What the reward `name` has given, in float64 and with NaN for None."""
    try:
        listed = given.tolist() if hasattr(given, "tolist") else list(given)
        numbers = [math.nan if x is None else x for x in listed]
        scores = torch.as_tensor(numbers, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserTypeError(f"{name} must return numbers, got {given!r:.80}") from error
    if scores.shape != (len(responses),) or isinstance(given, dict):
        raise UserValueError(
            f"{name} must return one score per response, shape [{len(responses)}], "
            f"got {'a dict' if isinstance(given, dict) else list(scores.shape)}"
        )
    narrow = scores.float()  # As the trainer will keep them.
    for row in (~narrow.isfinite()).nonzero().flatten().tolist():
        if listed[row] is not None:
            raise UserValueError(
                f"{name} must be finite, got {narrow[row].item()} in row {row}, for "
                f"{responses[row]!r:.200} to {place_of(prompts[row])}"
            )
    return scores


def _sampled_ids(completion: Completion) -> list[int]:
    assert completion.ids is not None, "only classifiers score stored texts"
    return list(completion.ids)


def copied(value: Any) -> Any:
    """A deep copy in which no two items are the same object, as a group's cells would be."""
    if type(value) in (int, str):  # Every token id of a rollout comes through here.
        return value
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    try:
        return copy.deepcopy(value)
    except TypeError:  # A handle, such as a lock or a connection, is meant to be shared.
        return value


def _hides(wrapper: Reward) -> bool:
    """Whether it refers to a function whose first parameter is `completions`."""
    if not inspect.isfunction(wrapper):
        return False
    seen = inspect.getclosurevars(wrapper)
    inner = filter(inspect.isfunction, [*seen.nonlocals.values(), *seen.globals.values()])
    return any([*inspect.signature(one).parameters][:1] == ["completions"] for one in inner)
