"""Converts between the user's strings and the model's tokens."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext._settings import PromptFormat

_CHECKED_AT_ONCE = 1024
_CONTEXT_TOKENS = 4


def as_prompts(prompts: Sequence[str]) -> list[str]:
    """Checks that `prompts` is a non-empty sequence of strings, and returns it as a list."""
    # Iterating over a table gives its columns' names.
    if (
        isinstance(prompts, str | Mapping)
        or not hasattr(prompts, "__getitem__")
        or hasattr(prompts, "columns")
    ):
        raise UserTypeError(f"prompts must be a sequence of strings, got {type(prompts).__name__}")
    listed = list(prompts)
    for index, prompt in enumerate(listed):
        if not isinstance(prompt, str):
            raise UserTypeError(
                f"prompts must be strings, got a {type(prompt).__name__} at index {index}"
                + ": pass one column of the data set" * isinstance(prompt, Mapping)
            )
    if not listed:
        raise UserValueError("prompts must not be empty")
    return listed


def context_of(model: Any) -> int | None:
    """The model's context length in tokens, or None if its config gives none."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return context if context and context > 0 else None


def cut(tokenizer: Any, text: str, limit: int, keep: str) -> str:
    """Cuts `text` to `limit` tokens, keeping its "end", its "start" or its first whole "lines"."""
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) <= limit:
        return text
    kept = ids[-limit:] if keep == "end" else ids[:limit]
    # A cut may fall between the bytes of a character.
    text = tokenizer.decode(kept, clean_up_tokenization_spaces=False).strip("\ufffd")
    return (text.rpartition("\n")[0].rstrip() or text) if keep == "lines" else text


def uses_chat(tokenizer: Any, config: PromptFormat) -> bool:
    """Whether prompts are put in the tokenizer's chat template."""
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if config.chat_template and not has_template:
        raise UserValueError("chat_template must be off, as the tokenizer has no template")
    return has_template and config.chat_template is not False


class TextCodec:
    """Turns prompts into the model's input, and its tokens back into responses."""

    def __init__(self, model: Any, tokenizer: Any, config: PromptFormat) -> None:
        self.tokenizer, self._config = tokenizer, config
        self.chat = uses_chat(tokenizer, config)
        self._longest = config.max_prompt_tokens
        self._room = context = context_of(model)
        if context is not None:
            self._room = context - config.max_response_tokens
            self._longest = min(self._longest, self._room - len(self._framed("")))
            if self._longest < 1:
                raise UserValueError(
                    f"max_response_tokens must leave room for a prompt in the model's {context} "
                    f"positions, got {config.max_response_tokens}"
                )

    def _framed(self, prompt: str) -> list[int]:
        text = self._config.prompt_prefix + prompt + self._config.prompt_suffix
        if self.chat:
            text = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
            )
        # A template writes its own special tokens.
        return self.tokenizer(text, add_special_tokens=not self.chat, verbose=False)["input_ids"]

    def encode(self, prompt: str) -> tuple[list[int], bool]:
        """Tokenises a prompt. Returns the model's input, and whether the prompt was cut.

        The prefix, the suffix and the chat template are never cut.
        """
        for limit in range(self._longest, 0, -1):
            kept = cut(self.tokenizer, prompt, limit, self._config.prompt_keep)
            ids = self._framed(kept)
            if not ids:
                raise UserValueError(f"a prompt has no tokens: {prompt!r:.80}")
            # Cut and framed, a text may come to a few more tokens than its parts did.
            if self._room is None or len(ids) <= self._room:
                return ids, kept != prompt
        raise UserValueError(f"a prompt does not fit in {self._room} tokens: {prompt!r:.80}")

    def check(self, prompts: list[str]) -> None:
        """Checks all prompts up front: raises for an empty one, and warns of long ones.

        An empty one would otherwise fail only when its batch comes up.
        """
        long = 0
        for start in range(0, len(prompts), _CHECKED_AT_ONCE):
            some = prompts[start : start + _CHECKED_AT_ONCE]
            rows = self.tokenizer(some, add_special_tokens=False, verbose=False)["input_ids"]
            if [] in rows and not self._framed(""):
                index = start + rows.index([])
                raise UserValueError(f"prompt {index} has no tokens: {prompts[index]!r}")
            long += sum(len(row) > self._longest for row in rows)
        if long:
            part = {"end": "last", "start": "first", "lines": "whole lines in the first"}
            warnings.warn(
                f"{long} of {len(prompts)} prompts are too long, and are cut to their "
                f"{part[self._config.prompt_keep]} {self._longest} tokens.",
                stacklevel=3,
            )

    def decode(self, rows: list[list[int]]) -> list[str]:
        return self.tokenizer.batch_decode(
            rows, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def continuations(self, prompts: Sequence[list[int]], rows: list[list[int]]) -> list[str]:
        """Decodes the text that each row adds to its prompt.

        Decoded alone, a row may lose its first space.
        """
        alone = self.decode(rows)
        if self.chat:
            return alone
        ends = [prompt[-_CONTEXT_TOKENS:] for prompt in prompts]
        joined = self.decode([end + row for end, row in zip(ends, rows, strict=True)])
        parts = zip(self.decode(ends), joined, alone, strict=True)
        return [both[len(end) :] if both.startswith(end) else own for end, both, own in parts]

    def tokens_holding(self, strings: Sequence[str]) -> list[int]:
        """The ids of the tokens whose text contains any of `strings`."""
        if not strings:
            return []
        pieces = self.tokenizer.batch_decode([[i] for i in range(len(self.tokenizer))])
        for string in strings:
            if not any(string in piece for piece in pieces):
                raise UserValueError(f"stop_strings must each fit in one token, got {string!r}")
        return [i for i, piece in enumerate(pieces) if any(string in piece for string in strings)]
