"""Calling a reward function: the columns that it takes, and the check of its scores."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._data import Prompt, warn_of_unused
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext._runs import users_code

# Called with a list of prompts, a list of responses, and lists of other columns by keyword.
Reward = Callable[..., Tensor | Sequence[float]]


def columns_for(reward: Reward, prompts: Sequence[str]) -> dict[str, list[Any]]:
    """The columns of the prompts' rows that `reward` takes. A row that lacks one has None."""
    inner = inspect.unwrap(reward)
    try:
        signature = inspect.signature(
            inner.forward if isinstance(inner, torch.nn.Module) else reward
        )
        usual = signature.bind_partial([], []).arguments
    except ValueError:  # Some built-in functions have no signature.
        return {}
    except TypeError as error:
        raise UserTypeError(f"the reward must take prompts and responses: {error}") from error
    rows = [prompt.columns if isinstance(prompt, Prompt) else {} for prompt in prompts]
    present = list(dict.fromkeys(name for row in rows for name in row if isinstance(name, str)))

    taken: dict[str, str] = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            taken |= {column: column for column in present if column not in signature.parameters}
        elif name not in usual and parameter.kind is not parameter.VAR_POSITIONAL:
            alike = [column for column in present if column.strip().casefold() == name.casefold()]
            if alike:
                taken[name] = alike[0]
            elif parameter.default is parameter.empty:
                raise UserValueError(
                    f"the reward takes {name}, but the prompts have no such column. Their other "
                    f"columns are: {', '.join(present) or 'none'}"
                )
    return {name: [row.get(column) for row in rows] for name, column in taken.items()}


def with_all_columns(reward: Reward, prompts: Sequence[str]) -> None:
    """Gives each row every column that `reward` takes, so that all batches make the same call."""
    warn_of_unused(prompts, columns := columns_for(reward, prompts))
    for index, prompt in enumerate(prompts):
        if columns and isinstance(prompt, Prompt):
            prompt.columns = {name: cells[index] for name, cells in columns.items()}


def scores_of(reward: Reward, prompts: list[str], responses: list[str]) -> Tensor:
    """Calls `reward`, checks that it gave one finite score per response, and returns them."""
    as_given = not getattr(reward, "reads_conversations", False)
    shown = [p.given if as_given and isinstance(p, Prompt) else p for p in prompts]
    # Copies, as the reward may change what it gets.
    shown = [p if isinstance(p, str) else list(map(dict, p)) for p in shown]
    columns = columns_for(reward, prompts)
    with users_code("the reward"):
        given = reward(shown, list(responses), **columns)
    try:
        scores = torch.as_tensor(given, dtype=torch.float32).detach().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserTypeError(f"the reward must return numbers, got {given!r:.80}") from error
    if scores.shape != (len(responses),):
        raise UserValueError(
            f"the reward must return one score per response, shape [{len(responses)}], "
            f"got {list(scores.shape)}"
        )
    if not scores.isfinite().all():
        row = int(scores.isfinite().int().argmin())
        raise UserValueError(
            f"the reward must be finite, got {scores[row].item()} for {responses[row]!r}"
        )
    return scores
