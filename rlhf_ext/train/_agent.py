"""What the policy can act on: the user's tools and environment, as TRL defines them."""

import contextlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter
from typing import Any

from rlhf_ext import _lm, _runs
from rlhf_ext._data import Prompt, PromptLike, column_name, columns_of, turns_of
from rlhf_ext._errors import UserTypeError, UserValueError

Tool = Callable[..., Any]
_HOOKS = ("reset", "step", "get_reward")


class Agent:
    """A run's tools and environment. It makes one environment, to see which methods that has."""

    def __init__(self, tools: Sequence[Tool] | None, factory: Callable[[], Any] | None) -> None:
        if not isinstance(tools, Sequence | None) or not all(map(callable, tools or ())):
            raise UserTypeError(f"tools must be a list of functions, got {tools!r:.80}")
        if factory is not None and not callable(factory):
            raise UserTypeError(
                "environment_factory must be a class, or a function that makes an environment, "
                f"got {type(factory).__name__}"
            )
        self.factory, self._tools = factory, list(tools or ())
        with _runs.users_code("environment_factory"), _runs.blamed("environment_factory"):
            probe: Any = factory and factory()
        self.name = type(probe).__name__
        self.hooks = {name for name in _HOOKS if callable(getattr(probe, name, None))}
        if "step" in self.hooks and _takes_an_action(probe.step):
            self.hooks.remove("step")
        if factory and not self.hooks and not self.tools_of(probe):
            raise UserTypeError(f"environment_factory gave a {self.name}, which has no methods")
        self.schemas = [_schema_of(name, tool) for name, tool in self.tools_of(probe).items()]
        reset = inspect.signature(probe.reset) if "reset" in self.hooks else inspect.Signature()
        self._parameters = [x for x in reset.parameters.values() if x.kind != x.VAR_POSITIONAL]

    def __bool__(self) -> bool:
        return bool(self.factory or self._tools)

    def rewards(self, reward: Any, weights: Sequence[float]) -> _lm.Rewards:
        """The run's rewards: `reward`, and the environment's own."""
        own = self.name if "get_reward" in self.hooks else None
        return _lm.Rewards(reward, weights, bool(self.factory), own)

    def tools_of(self, environment: Any) -> dict[str, Tool]:
        """The tools of an episode, by name."""
        # Listing the instance's members would evaluate its properties.
        methods = inspect.getmembers(type(environment), inspect.isfunction)
        public = [name for name, _ in methods if name[0] != "_" and name not in self.hooks]
        own = [] if "step" in self.hooks else [getattr(environment, name) for name in public]
        tools: dict[str, Tool] = {}
        for tool in [*self._tools, *own]:
            name = getattr(tool, "__name__", type(tool).__name__)
            if tools.setdefault(name, tool) is not tool:
                raise UserValueError(f"tools must have different names, but two are named {name}")
        return tools

    def for_model(self, prompt: PromptLike) -> PromptLike:
        """The prompt with the tools among its options. A column for `reset` counts as read."""
        if isinstance(prompt, Prompt) and prompt.unread and self._parameters:
            taken = set(map(column_name, self.row_of(prompt)))
            prompt = replace(prompt, unread=[name for name in prompt.unread if name not in taken])
        if not self.schemas:
            return prompt
        whole = _as_record(prompt)
        return replace(whole, options={**whole.options, "tools": self.schemas})

    def row_of(self, prompt: PromptLike, columns: Sequence[str] = ()) -> dict[str, Any]:
        """A copy of the cells that `reset` takes. Any of `columns` that it lacks is None."""
        whole = _as_record(prompt)
        given = turns_of(whole) if whole.as_messages else whole.given or whole.text
        row: dict[str, Any] = {**dict.fromkeys(columns), **whole.columns, "prompt": given}
        alike = {column_name(name): name for name in row}
        taken: dict[str, Any] = {}
        for parameter in self._parameters:
            if parameter.kind is Parameter.VAR_KEYWORD:
                taken |= row
            elif (name := alike.get(column_name(parameter.name))) is not None:
                taken[parameter.name] = row.pop(name)
            elif parameter.default is Parameter.empty:
                raise UserValueError(
                    f"{self.name}.reset takes {parameter.name}, but the prompts have no such "
                    f"column. They have: {', '.join(alike.values())}"
                )
        return _lm.copied(taken)

    def columns(self, prompts: Sequence[PromptLike]) -> dict[str, list[Any]]:
        """The cells of every column that `reset` takes. A row that lacks one has None."""
        names = list(dict.fromkeys(name for prompt in prompts for name in columns_of(prompt)))
        rows = [self.row_of(prompt, names) for prompt in prompts] if self._parameters else [{}]
        return {name: [row[name] for row in rows] for name in rows[0] if name != "prompt"}

    def with_tasks(self, prompts: Sequence[PromptLike]) -> list[PromptLike]:
        """The prompts, each with every column that `reset` takes, and with those as its `task`."""
        if not prompts or not (columns := self.columns(prompts)):
            return list(prompts)
        return [
            _with_task(_as_record(prompt), {name: cells[at] for name, cells in columns.items()})
            for at, prompt in enumerate(prompts)
        ]

    def prepared(self, prompts: Sequence[PromptLike], rewards: _lm.Rewards) -> list[PromptLike]:
        """The prompts, each with every column that `reset` or a reward takes."""
        filled = self.with_tasks(prompts)
        return rewards.prepared(filled, list(self.row_of(filled[0])))


def with_text(prompt: PromptLike, text: str) -> Prompt:
    """The prompt, with `text` added to the end of its last user turn."""
    whole = _as_record(prompt)
    turns = turns_of(whole)
    last = max((at for at, one in enumerate(turns) if one["role"] == "user"), default=-1)
    turns[last] = turns[last] | {"content": turns[last]["content"] + text}
    given = whole.given + text if isinstance(whole.given, str) else whole.given and turns
    return replace(whole, turns=turns, given=given)


def _as_record(prompt: PromptLike) -> Prompt:
    return prompt if isinstance(prompt, Prompt) else Prompt(turns_of(prompt), given=prompt)


def _with_task(prompt: Prompt, cells: Mapping[str, Any]) -> Prompt:
    known = set(map(column_name, prompt.columns))
    missing = {name: x for name, x in cells.items() if column_name(name) not in known}
    task = json.dumps(sorted(cells.items()), default=str, skipkeys=True)
    return replace(prompt, columns={**prompt.columns, **missing}, task=task)


def _takes_an_action(step: Tool) -> bool:
    """Whether a method named `step` is a tool, as it would be in TRL, and takes no messages."""
    with contextlib.suppress(UserValueError):
        arguments = _schema_of("step", step)["function"]["parameters"]["properties"]
        is_list = [x.get("type") in ("array", "object") for x in arguments.values()]
        return "messages" not in arguments and is_list != [True]
    return False


def _schema_of(name: str, tool: Tool) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as schemas

    try:
        return schemas.get_json_schema(tool)
    except (
        schemas.DocstringParsingException,
        schemas.TypeHintParsingException,
        AttributeError,
        NameError,
        TypeError,
    ) as error:
        raise UserValueError(
            f"the tool {name} must be a function with type hints, and with a docstring that has "
            f"each argument under Args: {error}"
        ) from error
