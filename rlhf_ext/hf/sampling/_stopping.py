"""Where a response ends: at EOS, or at the token that completes a stop string."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_ext.hf.sampling._text import TokenText

NEVER = 2**31


class StopRule:
    """The rule for where a response ends: at EOS, or at a stop string.

    A table on the device finds a string inside one token, and the host one that spans several.

    Args:
        strings: each stop string, with the first position in a response at which it counts.
    """

    def __init__(self, eos: Iterable[int], strings: Mapping[str, int], tokenizer: Any) -> None:
        self.eos, self._strings, self._text = sorted(eos), dict(strings), TokenText(tokenizer)
        pieces = self._text.pieces() if strings else []
        self._ends_from: dict[int, int] = {}
        for string, first in sorted(strings.items(), key=lambda item: -item[1]):
            self._ends_from |= {i: first for i, piece in enumerate(pieces) if string in piece}
        self._ends_from |= dict.fromkeys(self.eos, 0)
        # A token has at least a byte, so a string lies within this many. At 1, the table suffices.
        self.reach = max((len(string.encode()) for string in strings), default=1)
        lasts = {"\ufffd", *(string[-1] for string in strings)}
        self._closing = {i for i, piece in enumerate(pieces) if not lasts.isdisjoint(piece)}

    def table(self, size: int) -> Tensor:
        """For each of `size` ids, the first position from which it ends a response by itself."""
        known = {token: first for token, first in self._ends_from.items() if token < size}
        table = torch.full((size,), NEVER)
        table[list(known)] = torch.tensor(list(known.values()), dtype=torch.long)
        return table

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
