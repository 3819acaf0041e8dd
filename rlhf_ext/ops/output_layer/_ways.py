"""The ways to the output layer's gradients, which differ in what forward keeps for backward."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext.ops.output_layer import _tiles
from rlhf_ext.ops.output_layer._call import Call
from rlhf_ext.ops.output_layer._products import multiply
from rlhf_ext.ops.output_layer._tiles import Chunk, Walk
from rlhf_ext.ops.vocabulary import Gradients, Partial

# Bytes of logits held at once, where a chunk needs all of its tiles together.
HELD_BYTES = 256 << 20

Found = Sequence[Tensor | None]  # The gradients of hidden, weight and bias; None where not wanted.


class Recompute:
    """Keeps no logits, so backward computes them again: four products in all."""

    @staticmethod
    def forward(call: Call) -> Partial:
        """The results, and as their state all that `backward` gets as `saved`."""
        return Walk(call, call.formula.mask).forward()

    @staticmethod
    def backward(call: Call, saved: Sequence[Tensor], grads: Gradients, wanted: Any) -> Found:
        walk = Walk(call, call.formula.active(grads, 1))

        def gradient_of(chunk: Chunk, span: slice, rest: Any) -> Tensor:
            return chunk.formula.backward_(walk.logits(chunk.hidden, span), *rest)

        return walk.backward(saved, grads, wanted, gradient_of)


class KeepLogits:
    """Keeps all the logits, which are few: three products."""

    @staticmethod
    def forward(call: Call) -> Partial:
        walk = Walk(call, call.formula.mask, held=True)
        results, state = walk.forward()
        return Partial(results, (*state, walk.memory))

    @staticmethod
    def backward(call: Call, saved: Sequence[Tensor], grads: Gradients, wanted: Any) -> Found:
        *state, logits = saved
        walk = Walk(call, call.formula.active(grads, 1), held=True, memory=logits)
        rows, among = len(logits) // len(call.weight), walk.index
        if rows not in (walk.total, walk.count):  # Forward's rows are the unmasked positions.
            among = call.formula.mask.cumsum(0)[among] - 1  # type: ignore[union-attr]

        def gradient_of(chunk: Chunk, span: slice, rest: Any) -> Tensor:
            if rows == walk.count:  # Out of place, as backward may run again.
                return chunk.formula.backward(walk.tile(rows, span), *rest)
            return chunk.formula.backward_(walk.tile(rows, span)[among], *rest)

        return walk.backward(state, grads, wanted, gradient_of)


class KeepGradient:
    """Under a frozen weight, keeps each result's gradient to its hidden state: two products."""

    @staticmethod
    def forward(call: Call) -> Partial:
        walk = Walk(call, call.formula.mask, _held_rows(call), held=True)
        kept = call.hidden.new_zeros(walk.total, call.hidden.shape[-1])

        def differentiate(chunk: Chunk, own: Partial) -> None:
            total, ones = walk.new_sum(chunk), [torch.ones_like(own.results[0])]
            for span in walk.spans:
                logits, start = walk.tile(len(total), span), walk.start + span.start
                grad_logits = chunk.formula.backward_(logits, start, own.state, ones)
                multiply(total, grad_logits.to(call.product), walk.weight[span], span.start > 0)
            kept[chunk.at] = total.to(kept.dtype)

        return Partial(walk.forward(differentiate).results, (kept,))

    @staticmethod
    def backward(call: Call, saved: Sequence[Tensor], grads: Any, wanted: Any) -> Found:
        grad_hidden = torch.mul(saved[0], grads[0].unsqueeze(1), out=torch.empty_like(saved[0]))
        return grad_hidden.masked_fill_(~call.formula.active(grads, 1).unsqueeze(1), 0), None, None


class AtOnce:
    """`KeepLogits` in one product, for calls so small that Python's own time counts."""

    @staticmethod
    def forward(call: Call) -> Partial:
        logits = F.linear(call.hidden.contiguous(), call.weight, call.bias)
        results, state = call.formula.forward(logits)
        return Partial(results, (*state, logits))

    @staticmethod
    def backward(call: Call, saved: Sequence[Tensor], grads: Gradients, wanted: Any) -> Found:
        (*state, logits), hidden, weight = saved, call.hidden, call.weight
        grad_logits = call.formula.backward(logits, None, state, grads).view(-1, weight.shape[0])
        keep = call.formula.active(grads, hidden.dim() - 1).unsqueeze(-1)
        found: list[Tensor | None] = [None] * 3
        if wanted[0]:  # `out=` keeps autocast out of the products.
            grad_hidden = torch.mm(grad_logits, weight, out=hidden.new_empty(0))
            found[0] = grad_hidden.view_as(hidden).where(keep, 0)
        if wanted[1]:
            states = hidden.where(keep, 0).reshape(-1, weight.shape[1])
            found[1] = torch.mm(grad_logits.T, states, out=weight.new_empty(weight.shape))
        if wanted[2]:
            found[2] = grad_logits.sum(0, dtype=weight.dtype)
        return found


def choose(call: Call, trained: bool) -> type:
    """The way with the fewest products among those that fit in memory."""
    (hidden, weight, bias), mask = call.inputs(), call.formula.mask
    size, width = weight.shape
    # The logits and their gradient must fit together.
    fitting = HELD_BYTES // (2 * size * call.logits.itemsize)
    count, eager = hidden.numel() // width, _backend.has_values(hidden)
    if eager and count <= fitting and _is_simple(call, count, trained):
        return AtOnce
    if not trained:
        return Recompute
    frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    # Forward does not know the loss scale, without which small gradients underflow in float16.
    frozen = frozen and torch.float16 not in (call.product, hidden.dtype)
    frozen = frozen and call.formula.is_scalar(hidden.dim() - 1)
    if eager:
        # They must be one chunk too, also for a rank that chooses another way.
        fitting = min(fitting, _held_rows(call) if frozen and call.shard else _tiles.CHUNK_ROWS)
        if count > fitting and mask is not None and _backend.on_host(mask) and _tiles.drops(call):
            count = int(mask.bool().count_nonzero())
        if count <= fitting:
            return KeepLogits
    return KeepGradient if frozen else Recompute


def _is_simple(call: Call, count: int, trained: bool) -> bool:
    """Whether a call has nothing to drop, cast, split or merge."""
    return (
        call.shard is None
        and call.hidden.dtype == call.weight.dtype == call.product == call.logits
        and (call.bias is None or call.bias.dtype == call.logits)
        and not ((trained or call.formula.mask is not None) and _tiles.drops(call))
        and not _tiles.is_unaligned(call, count)
    )


def _held_rows(call: Call) -> int:
    """The positions in a chunk whose tiles are held. It may always be as large as the weight."""
    (size, width), multiple = call.weight.shape, _tiles.MULTIPLE
    # The ranks of a sharded vocabulary must agree, whatever their slices.
    fitting = multiple * 8 if call.shard else HELD_BYTES // (size * call.logits.itemsize)
    rows = max(fitting, width * call.product.itemsize // call.logits.itemsize, 1)
    return min(rows if rows < multiple else rows - rows % multiple, _tiles.CHUNK_ROWS)
