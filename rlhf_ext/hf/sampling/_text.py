"""The text of a few tokens from the middle of a response."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

# Decoding a vocabulary takes up to a second, so it is done once for each tokenizer.
_pieces: "weakref.WeakKeyDictionary[Any, list[str]]" = weakref.WeakKeyDictionary()


class TokenText:
    """Decodes tokens as they read inside a longer text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def shown(self, ids: Sequence[int]) -> str:
        """Decodes every token."""
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def within_text(self, ids: Sequence[int]) -> str:
        """Decodes tokens as they read after others. At a text's start, one may lose its space."""
        first, text = self._letter
        return self.shown([*first, *ids])[len(text) :]

    def from_a_character(self, ids: Sequence[int]) -> list[int]:
        """The tokens, less any at their start that hold the rest of an earlier character.

        A byte-fallback tokenizer decodes a run of bytes as a whole. One stray byte turns the whole
        run into U+FFFD, with any newline in it.
        """
        return list(itertools.dropwhile(self.continuation_bytes.__contains__, ids))

    @functools.cached_property
    def continuation_bytes(self) -> set[int]:
        """A byte-fallback tokenizer's tokens for the bytes that follow a character's first."""
        names = [f"<0x{byte:02X}>" for byte in range(0x80, 0xC0)]
        ids = self._tokenizer.convert_tokens_to_ids(names)
        return set(ids) - {None, self._tokenizer.unk_token_id} if len(set(ids)) > 1 else set()

    def pieces(self) -> list[str]:
        """Each token's text, as `within_text` gives it."""
        tokenizer = self._tokenizer
        if len(_pieces.get(tokenizer, ())) != len(tokenizer):
            first, text = self._letter
            rows = [[*first, token] for token in range(len(tokenizer))]
            decoded = tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
            _pieces[tokenizer] = [piece[len(text) :] for piece in decoded]
        return _pieces[tokenizer]

    @functools.cached_property
    def _letter(self) -> tuple[list[int], str]:
        ids = self._tokenizer("a", add_special_tokens=False)["input_ids"]
        return ids, self.shown(ids)
