"""The prompts and the reward that a command's settings name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rlhf_ext.train import _prose, _tables
from rlhf_ext.train._classifier import SENTIMENT, Classifier
from rlhf_ext.train._config import Computing
from rlhf_ext.train._presets import BOOK_PRESETS
from rlhf_ext.train._prompts import OPENINGS, read_prompts, read_prose
from rlhf_ext.train._rewards import Reward, function_reward, names_function
from rlhf_ext.train._settings import PromptSource


def prompts_of(settings: PromptSource, preset: str | None) -> Callable[[Any], list[str]]:
    """Reads the file at once, so that a bad one is refused before a model is loaded.

    The result takes the tokenizer, without which a book cannot be cut.
    """
    path, book = Path(settings.prompts or OPENINGS), settings.book
    if book and (settings.prompts is None or _tables.is_table(path)):
        raise ValueError("--book needs --prompts with a plain text file")
    if book is None and preset in BOOK_PRESETS and not _tables.is_table(path):
        book = bool(_prose.wrapped_at(_tables.read_text(path)))
    if not book:
        prompts = read_prompts(path, settings.prompt_column, may_be_wrapped=book is False)
        return lambda _: prompts
    text, lengths = read_prose(path), (settings.book_min_tokens, settings.book_max_tokens)

    def cut(tokenizer: Any) -> list[str]:
        if not (passages := _prose.passages(text, tokenizer, *lengths)):
            raise ValueError(
                f"{path} has no run of whole sentences of {lengths[0]} to {lengths[1]} tokens"
            )
        return passages

    return cut


def reward_of(
    name: str | None, label: str | None, device: torch.device, config: Computing, chat: bool
) -> Reward:
    if name and names_function(name):
        return function_reward(name)
    return Classifier.named(name or SENTIMENT, device, config, label, chat)
