"""The user's own prompts to evaluate on, which are never trained on."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from rlhf_ext._data._held_out import without
from rlhf_ext._data._prompts import read_prompts
from rlhf_ext._data._record import AnyPrompt, Prompt, PromptLike
from rlhf_ext._data._tables import is_table
from rlhf_ext._errors import UserValueError


def read_eval_prompts(name: str | None, column: str | None = None) -> list[Prompt]:
    """Reads the prompts that the setting `eval_prompts` names, as those to train on are read."""
    if not name:
        return []
    path = Path(name)
    column = column if is_table(path) else None
    return read_prompts(path, column)


def left_for_training(
    prompts: Sequence[AnyPrompt], eval_prompts: Sequence[PromptLike]
) -> list[AnyPrompt]:
    """The prompts that are not also evaluated on."""
    if not (left := without(prompts, eval_prompts)):
        raise UserValueError(
            "every prompt to train on is also in eval_prompts, and those are left out of "
            "training: evaluate on other prompts"
        )
    if count := len(prompts) - len(left):
        warnings.warn(
            f"Prompts that are also in eval_prompts are left out of training: {count}.",
            stacklevel=1,
        )
    return left
