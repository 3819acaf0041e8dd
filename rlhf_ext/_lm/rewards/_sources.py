"""Loads the prompts and the reward that a command's settings name."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rlhf_ext import _data
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.rewards._calling import Reward
from rlhf_ext._lm.rewards._classifier import SENTIMENT, Classifier
from rlhf_ext._runs import import_function, names_function
from rlhf_ext._settings import BOOK_PRESETS, ComputeSettings, PromptSource, RewardSource


def prompt_reader(
    settings: PromptSource, preset: str | None
) -> Callable[[Any], Sequence[_data.PromptLike]]:
    """Returns a function that takes the tokenizer, needed to cut a book, and gives the prompts.

    The file is read at once, so that a bad one is refused before a model is loaded.
    """
    path, book = Path(settings.prompts or _data.OPENINGS), settings.book
    if book and (settings.prompts is None or _data.is_table(path)):
        raise UserValueError("--book needs --prompts with a plain text file")
    if book is None and preset in BOOK_PRESETS and not _data.is_table(path):
        book = bool(_data.wrapped_at(_data.read_text(path)))
    if not book:
        prompts = _data.read_prompts(path, settings.prompt_column, may_be_wrapped=book is False)
        return lambda _: prompts
    text, lengths = _data.read_prose(path), (settings.book_min_tokens, settings.book_max_tokens)

    def cut(tokenizer: Any) -> list[_data.Prompt]:
        if not (passages := _data.passages(text, tokenizer, *lengths)):
            raise UserValueError(
                f"{path} has no run of whole sentences of {lengths[0]} to {lengths[1]} tokens"
            )
        return passages

    return cut


def short_name(name: str) -> str:
    """What a reward's metrics are called, unless another reward has that name too."""
    return re.split(r"[:/]", name.rstrip("/"))[-1]


def load_scorers(
    source: RewardSource, device: torch.device, config: ComputeSettings, chat: bool
) -> dict[str, Reward]:
    """Loads the functions and classifiers that `source` names, each under a short name."""
    names = source.reward or (SENTIMENT,)
    if len(set(names)) < len(names):
        raise UserValueError("--reward names the same reward twice: give it a weight instead")
    short = list(map(short_name, names))
    return {
        key if short.count(key) == 1 and key != "score" else name: import_function(name)
        if names_function(name)
        else Classifier.named(name, device, config, source.reward_label, chat)
        for key, name in zip(short, names, strict=True)
    }
