"""Where a response ends: at EOS, or at the token that completes a stop string."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf_ext._lm.text._codec import TextCodec
from rlhf_ext._settings import SamplingSettings


class StopRule:
    """The rule for where a response ends: at EOS, or at a stop string.

    A table on the device finds a string inside one token, and the host one that spans several.
    """

    def __init__(self, text: TextCodec, config: SamplingSettings) -> None:
        self.eos = sorted(text.eos) if config.stop_at_eos else []
        # Each string, with the first position at which it counts.
        self._strings = dict.fromkeys(config.stop_strings, config.stop_from)
        if config.stop_at_eos and text.template and text.template.stop_string:
            self._strings[text.template.stop_string] = 0
        self._text, self._from, self._tables = text, config.stop_from, list[Tensor]()
        pieces = text.pieces() if self._strings else []
        self._holding = [
            [i for i, piece in enumerate(pieces) if any(s in piece for s in strings)]
            for strings in ([s for s, at in self._strings.items() if at == 0], self._strings)
        ]
        # A token has at least a byte, so a string lies within this many. At 1, the table suffices.
        self.reach = max((len(string.encode()) for string in self._strings), default=1)
        lasts = {"\ufffd", *(string[-1] for string in self._strings)}
        self._closing = {i for i, piece in enumerate(pieces) if not lasts.isdisjoint(piece)}

    def prepare(self, logits: Tensor) -> None:
        """Makes lookup tables, as `isin` with many tokens sorts them and waits for the device."""
        ids = torch.arange(logits.shape[-1], device=logits.device)
        self._tables = [torch.isin(ids, ids.new_tensor(self.eos + x)) for x in self._holding]

    def ends(self, tokens: Tensor, position: int) -> Tensor:
        """Whether each of the tokens at that position ends its response by itself."""
        return self._tables[position >= self._from][tokens]

    def length(self, ids: Sequence[int], start: int = 0, offset: int = 0) -> int | None:
        """How many of `ids` there are up to the first from `start` on that completes a string.

        `offset` is the position of the first of them in its response.
        """
        for at in range(max(start, 0), len(ids)):
            if ids[at] in self._closing:
                before, after = self._texts(ids[max(at + 1 - self.reach, 0) : at + 1])
                known = len(os.path.commonprefix([before, after]))  # noqa: RUF071
                for string, first in self._strings.items():
                    if offset + at >= first and string in after[max(known + 1 - len(string), 0) :]:
                        return at + 1
        return None

    def _texts(self, ids: Sequence[int]) -> tuple[str, str]:
        """The text of `ids` without and with their last token, in whole characters."""
        ids = self._text.from_a_character(ids)
        starts = (at for at, token in enumerate(ids) if token not in self._text.continuation_bytes)
        return self._text.within_text(ids[: max(starts, default=0)]), self._text.within_text(ids)

    def reason(self, response: list[int], truncated: bool) -> str:
        """Why a response stopped: "eos", "stop_token" or "length"."""
        return "length" if truncated else "eos" if response[-1] in self.eos else "stop_token"
