"""The responses so far, in buffers on the device that keep their addresses and shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext import ops
from rlhf_ext.hf._batch import upload
from rlhf_ext.hf.sampling._runner import Prediction
from rlhf_ext.hf.sampling._stopping import StopRule
from rlhf_ext.hf.sampling._turns import Turns

ValueHead = Callable[[Tensor], Tensor]


class Drawn(NamedTuple):
    """Responses, padded on the right with 0 to `[rows, tokens]`. The last two are `[rows]`."""

    tokens: Tensor
    attended: Tensor
    mask: Tensor  # The tokens that the model wrote. The other attended ones answer its replies.
    logprobs: Tensor
    sampler_logprobs: Tensor  # In the distribution that was drawn from.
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
        turns: answers each reply. Without it, a response is one reply.
    """

    def __init__(
        self,
        limits: Tensor,
        uniforms: Tensor,
        options: dict[str, Any],
        rule: StopRule,
        value_head: ValueHead | None,
        turns: Turns | None,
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
        self._turns, self.paused = turns, dict[int, int]()  # The length of each row that waits.
        self._reply_starts = torch.zeros_like(self._counts)
        self._is_answer = torch.zeros_like(self.tokens, dtype=torch.bool)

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
        ends = going & (at - self._reply_starts[rows] >= self._ends_from[token]) & (at < limits)
        self._counts[rows] = counts = at + going
        self._ended[rows] = self._ended[rows] | ends
        self._going[rows] = going & ~ends & (counts < limits + self.extra_steps)

    def still_going(self, rows: Sequence[int], new_tokens: int) -> list[int]:
        """Those of `rows` that go on, after each has drawn up to `new_tokens`. It waits.

        A row whose reply has ended, and that will be answered, joins `paused`.
        """
        going = self._not_stopped(rows, new_tokens)
        if self._turns and len(going) < len(rows):
            stopped = sorted({*rows} - {*going})
            index = self._index(stopped)
            facts = self._ended[index], self._reply_starts[index], self.lengths(index)
            table = torch.cat([torch.stack(facts, 1), self.tokens[index]], 1).tolist()
            for row, (has_ended, start, end, *ids) in zip(stopped, table, strict=True):
                with torch.autocast(self.device.type, enabled=False):  # A tool may use torch.
                    if has_ended and self._turns.on_reply(row, ids[start:end]):
                        self.paused[row] = end
        return going

    def resume(self) -> dict[int, range]:
        """Waits for answers, and adds them to their rows. No row may be drawing meanwhile.

        Returns the rows that go on, each with the places of its answer's tokens.
        """
        assert self._turns, "only a row that is answered pauses"
        resumed = {}
        for row, answer in sorted(self._turns.answers().items()):
            start = self.paused.pop(row)
            if answer is None:
                continue
            limit = int(self.host_limits[row])
            ids = answer.ids[: limit - start]
            end = start + len(ids)
            limit = end if answer.is_last else limit
            self.tokens[row, start:end], self._is_answer[row, start:end] = self._index(ids), True
            self._counts[row], self._reply_starts[row], self._limits[row] = end, end, limit
            goes_on = end < limit + self.extra_steps
            self._ended[row], self._going[row] = False, goes_on
            if goes_on:
                resumed[row] = range(start, end)
        return resumed

    def _index(self, numbers: Sequence[int]) -> Tensor:
        return upload(torch.tensor(numbers, dtype=torch.long), self.device)

    def _not_stopped(self, rows: Sequence[int], new_tokens: int) -> list[int]:
        index = self._index(rows)
        if self._rule.reach == 1:
            return [r for r, goes in zip(rows, self._going[index].tolist(), strict=True) if goes]

        window, lengths = self._rule.reach + new_tokens, self.lengths(index)[:, None]
        replies = self._reply_starts[index, None]
        starts = (lengths - window).maximum(replies)
        columns = (starts + torch.arange(window, device=self.device)).minimum(lengths)
        latest = self.tokens[index[:, None], columns]
        table = torch.cat([self._going[index, None], replies, starts, lengths, latest], 1).tolist()
        going, stopped = [], []
        for row, (goes, reply, start, end, *ids) in zip(rows, table, strict=True):
            first_new = end - start - new_tokens
            if length := self._rule.length(ids[: end - start], first_new, start - reply):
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
        attended = torch.arange(width, device=self.device) < lengths[:, None]
        mask = attended & ~self._is_answer[:-1, :width]
        logprobs, sampler_logprobs, values = self._scores[:, :-1, :width].where(mask, 0)
        return Drawn(
            tokens=self.tokens[:-1, :width].where(attended, 0),
            attended=attended,
            mask=mask,
            logprobs=logprobs,
            sampler_logprobs=sampler_logprobs,
            values=values,
            truncated=truncated,
            final_values=self._scores[2, rows, lengths].where(truncated, 0),
        )
