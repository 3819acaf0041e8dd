"""Which tokens end a response."""

import torch
from torch import Tensor

from rlhf_ext._lm.text._codec import TextCodec
from rlhf_ext._settings import SamplingSettings


class StopRule:
    """A response ends at EOS, and from position `stop_from` on at a token with a stop string."""

    def __init__(self, text: TextCodec, config: SamplingSettings) -> None:
        self.eos = sorted(text.eos) if config.stop_at_eos else []
        self._stops, self._from = text.tokens_holding(config.stop_strings), config.stop_from
        self._tables: list[Tensor] = []

    def prepare(self, logits: Tensor) -> None:
        """Makes lookup tables, as `isin` with many tokens sorts them and waits for the device."""
        ids = torch.arange(logits.shape[-1], device=logits.device)
        self._tables = [
            torch.isin(ids, ids.new_tensor(x)) for x in (self.eos, self.eos + self._stops)
        ]

    def ends(self, tokens: Tensor, position: int) -> Tensor:
        """Whether each of the tokens at that position ends its response."""
        return self._tables[position >= self._from][tokens]

    def reason(self, response: list[int], truncated: bool) -> str:
        """Why a response stopped: "eos", "stop_token" or "length"."""
        return "length" if truncated else "eos" if response[-1] in self.eos else "stop_token"
