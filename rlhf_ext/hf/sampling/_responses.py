"""The responses so far, in buffers on the device that keep their addresses and shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext import ops
from rlhf_ext.hf._batch import upload
from rlhf_ext.hf.sampling._runner import Prediction
from rlhf_ext.hf.sampling._stopping import StopRule

ValueHead = Callable[[Tensor], Tensor]


class Drawn(NamedTuple):
    """Responses, padded on the right with 0 to `[rows, tokens]`. The last two are `[rows]`."""

    tokens: Tensor
    mask: Tensor
    logprobs: Tensor
    sampler_logprobs: Tensor
    values: Tensor  # Of the state before each token. They are 0 with no value head.
    truncated: Tensor
    final_values: Tensor  # After the last token of a truncated response.


class Responses:
    """Draws each row's next token from its logits, and knows which rows go on.

    One more row, `spare`, never draws. It fills a batch of fixed size.

    Args:
        limits: `[rows]` on the host, the most tokens of each response.
        uniforms: `[rows, the largest limit]` on the device, a random number for each token.
        options: those of `sample_tokens`.
    """

    def __init__(
        self,
        limits: Tensor,
        uniforms: Tensor,
        options: dict[str, Any],
        rule: StopRule,
        value_head: ValueHead | None,
    ) -> None:
        self.spare, self.device, self.host_limits = len(limits), uniforms.device, limits
        self._options, self._rule, self._value_head = options, rule, value_head
        # The value after a truncated response takes one more step, whose token is dropped. A row
        # that has stopped may stay in the batch for a while, and writes just past its end.
        self.extra_steps = int(value_head is not None)
        self._uniforms = torch.nn.functional.pad(uniforms, (0, 2, 0, 1))
        self._limits = upload(torch.cat([limits, limits.new_ones(1)]), self.device)
        self.tokens = torch.zeros_like(self._uniforms, dtype=torch.long)
        self._scores = torch.zeros(3, *self.tokens.shape, dtype=torch.float32, device=self.device)
        is_real = torch.arange(self.spare + 1, device=self.device) < self.spare
        self._counts, self._going = (~is_real).long(), is_real
        self._ended = torch.zeros_like(is_real)
        self._ends_from: Tensor | None = None

    @property
    def state(self) -> list[Tensor]:
        """All that `draw` writes to."""
        return [self.tokens, self._scores, self._counts, self._going, self._ended]

    def lengths(self, rows: Tensor) -> Tensor:
        """How many tokens each of these rows has."""
        return self._counts[rows].minimum(self._limits[rows])

    def draw(self, rows: Tensor, prediction: Prediction) -> None:
        """Adds a token to each of `rows` that goes on. It does not wait for the device."""
        if self._ends_from is None:
            self._ends_from = upload(self._rule.table(prediction.logits.shape[-1]), self.device)
        at, going, limits = self._counts[rows], self._going[rows], self._limits[rows]
        uniforms = self._uniforms[rows, at].to(prediction.logits.device)
        drawn = ops.sample_tokens(prediction.logits, uniforms, **self._options)
        token, *scores = (x.to(self.device) for x in drawn)
        if self._value_head:
            scores.append(self._value_head(prediction.hidden).reshape(-1).to(self.device))
        self.tokens[rows, at] = token
        self._scores[: len(scores), rows, at] = torch.stack(scores).float()
        ends = going & (at >= self._ends_from[token]) & (at < limits)
        self._counts[rows] = counts = at + going
        self._ended[rows] = self._ended[rows] | ends
        self._going[rows] = going & ~ends & (counts < limits + self.extra_steps)

    def still_going(self, rows: Sequence[int], new_tokens: int) -> list[int]:
        """Those of `rows` that go on, after each has drawn up to `new_tokens`. It waits."""
        index = upload(torch.tensor(rows, dtype=torch.long), self.device)
        if self._rule.reach == 1:
            return [r for r, goes in zip(rows, self._going[index].tolist(), strict=True) if goes]

        window, lengths = self._rule.reach + new_tokens, self.lengths(index)[:, None]
        starts = (lengths - window).clamp(min=0)
        columns = (starts + torch.arange(window, device=self.device)).minimum(lengths)
        facts = self._going[index, None], starts, lengths, self.tokens[index[:, None], columns]
        going, stopped = [], []
        for row, (goes, start, end, *ids) in zip(rows, torch.cat(facts, 1).tolist(), strict=True):
            if length := self._rule.length(ids[: end - start], end - start - new_tokens, start):
                stopped.append((row, start + length))
            elif goes:
                going.append(row)
        if stopped:
            index, lengths = upload(torch.tensor(stopped), self.device).unbind(1)
            self._counts[index] = lengths
            self._going.index_fill_(0, index, False)
            self._ended.index_fill_(0, index, True)
        return going

    def finished(self) -> Drawn:
        rows = torch.arange(self.spare, device=self.device)
        lengths, truncated = self.lengths(rows), ~self._ended[:-1]
        width = int(lengths.max()) if self.spare else 0
        mask = torch.arange(width, device=self.device) < lengths[:, None]
        logprobs, sampler_logprobs, values = self._scores[:, :-1, :width].where(mask, 0)
        return Drawn(
            tokens=self.tokens[:-1, :width].where(mask, 0),
            mask=mask,
            logprobs=logprobs,
            sampler_logprobs=sampler_logprobs,
            values=values,
            truncated=truncated,
            final_values=self._scores[2, rows, lengths].where(truncated, 0),
        )
