"""The driver: large matrix products, and a formula's kernels on each tile of their logits.

A chunk is some positions, and a tile is a chunk's logits for some of the vocabulary. Forward
carries the formula's sums from tile to tile. Backward turns each tile into its gradient, and
multiplies that into the layer's gradients.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext.ops.output_layer._call import Call, Index, TiledFormula
from rlhf_ext.ops.output_layer._products import multiply, project, widens_inside
from rlhf_ext.ops.vocabulary import Gradients, Partial

# Positions in a chunk. With one chunk, the weight's gradient needs no float32 copy to add up in.
CHUNK_ROWS = 8192
# Bytes of a tile. A CPU keeps its tile near the cache, and a GPU wants few, large launches.
TILE_BYTES = {"cpu": 32 << 20, "cuda": 256 << 20}
# Tiles are a multiple of this wide.
MULTIPLE = 128
# cuBLAS's fast 16-bit kernels need rows of a multiple of 16 bytes. From this many positions on, it
# pays to give the last few ids of an odd vocabulary a tile of their own.
ALIGN_FROM = 128
# With fewer multiply-adds than this, dropping idle positions takes longer than computing them.
DROP_ABOVE = 1 << 23


class Chunk(NamedTuple):
    """Some positions, with their hidden states and their part of the formula."""

    at: Index  # Among all positions.
    hidden: Tensor
    formula: TiledFormula  # With a mask only if idle positions were not dropped.


def drops(call: Call) -> bool:
    """Whether idle positions are left out of the products, rather than zeroed."""
    # The ranks of a sharded vocabulary must agree, whatever their slices.
    large = call.shard is not None or call.hidden.numel() * call.weight.shape[0] > DROP_ABOVE
    return call.may_wait and large


def is_unaligned(call: Call, rows: int) -> bool:
    """Whether the last few ids need a tile of their own."""
    odd = call.product.itemsize == 2 and call.weight.shape[0] % 8 != 0
    return odd and rows >= ALIGN_FROM and not _backend.on_host(call.weight)


class Walk:
    """One pass over the tiles of the positions in `keep`.

    Args:
        rows: the most positions in a chunk, if fewer than usual.
        held: a chunk's tiles lie one after another. Otherwise each takes the place of the last.
        memory: the tiles that an earlier walk held.
    """

    def __init__(
        self,
        call: Call,
        keep: Tensor | None,
        rows: int | None = None,
        held: bool = False,
        memory: Tensor | None = None,
    ) -> None:
        self.call, self.held, self.rows = call, held, rows or CHUNK_ROWS
        self.weight, self.bias = call.operands()
        self.start = 0 if call.shard is None else call.shard.start
        size, width = self.weight.shape
        self.total = self.count = call.hidden.numel() // width
        # The positions to compute, or None for all, and the mask that is left to apply.
        self.index, self.mask = None, keep
        if keep is not None and drops(call):
            index = keep.nonzero().squeeze(1)
            self.count, self.mask = len(index), None
            self.index = None if self.count == self.total else index

        rows = min(self.rows, self.count) if memory is None else len(memory) // size
        kind = "cpu" if _backend.on_host(self.weight) else "cuda"
        # A tile of the weight that is widened counts as much as one of logits.
        widened = call.logits != call.product and not widens_inside(self.weight)
        each = max(rows, width * widened, 1) * call.logits.itemsize
        columns = max(TILE_BYTES[kind] // each // MULTIPLE, 1) * MULTIPLE
        cuts = {*range(0, size, columns), size, size - size % 8 * is_unaligned(call, rows)}
        self.spans = [slice(*ends) for ends in itertools.pairwise(sorted(cuts))]
        if memory is None:
            elements = rows * (size if held else min(size, columns))
            memory = self.weight.new_empty(elements, dtype=call.logits)
        self.memory = memory

    def _chunks(self) -> Iterator[Chunk]:
        for begin in range(0, self.count, self.rows):
            span = slice(begin, min(begin + self.rows, self.count))
            at = span if self.index is None else self.index[span]
            hidden = _gather(self.call.hidden, at).to(self.call.product).contiguous()
            yield Chunk(at, hidden, self.call.formula.at(at, _part(self.mask, at)))

    def tile(self, rows: int, span: slice) -> Tensor:
        """The memory of the tile for the ids in `span`."""
        columns = span.stop - span.start
        flat = self.memory.narrow(0, rows * span.start * self.held, rows * columns)
        return flat.view(rows, columns)

    def logits(self, hidden: Tensor, span: slice) -> Tensor:
        """Computes a tile."""
        logits = self.tile(len(hidden), span)
        project(logits, hidden, self.weight[span], _part(self.bias, span))
        return logits

    def new_sum(self, chunk: Chunk) -> Tensor:
        """Memory in which the tiles' gradients for a chunk's hidden states add up."""
        return torch.empty_like(chunk.hidden, dtype=_adding(chunk.hidden.dtype, len(self.spans)))

    def forward(self, after_chunk: Callable[[Chunk, Partial], None] | None = None) -> Partial:
        """The formula's outcome at all positions, with 0 at those that are left out."""
        call, outcome = self.call, None
        whole = call.shard is None and len(self.spans) == 1
        if self.index is not None or not 0 < self.count <= self.rows:
            outcome = call.formula.empty(self.memory.new_empty(self.total, 0))
        outputs = [x.zero_() for x in itertools.chain(*outcome or ())]
        for chunk in self._chunks():
            own = None
            for span in self.spans:
                start = None if whole else self.start + span.start
                own = chunk.formula.forward(self.logits(chunk.hidden, span), start, own)
            assert own
            if not whole:
                own = chunk.formula.finished(own, 1, call.shard, len(self.weight))
            for output, part in zip(outputs, itertools.chain(*own), strict=False):
                output[chunk.at] = part
            outcome = outcome or own
            if after_chunk:
                after_chunk(chunk, own)
        assert outcome
        return outcome

    def backward(
        self,
        state: Sequence[Tensor],
        grads: Gradients,
        wanted: Sequence[bool],
        gradient_of: Callable[[Chunk, slice, tuple[object, ...]], Tensor],
    ) -> list[Tensor | None]:
        """The wanted gradients of hidden, weight and bias.

        `gradient_of(chunk, span, rest)` gives a tile's gradient. `rest` is the arguments of the
        formula's `backward` after the logits.
        """
        call, (size, width) = self.call, self.weight.shape
        new = call.hidden.new_empty if self.count else call.hidden.new_zeros
        adding = _adding(call.product, -(-self.count // self.rows))
        grad_hidden = call.hidden.new_zeros(self.total, width) if wanted[0] else None
        grad_weight = new(size, width, dtype=adding) if wanted[1] else None
        grad_bias = new(size, dtype=_adding(call.product, 2)).zero_() if wanted[2] else None
        for number, chunk in enumerate(self._chunks()):
            own = [[_part(x, chunk.at) for x in tensors] for tensors in (state, grads)]
            # An idle position's NaN must not reach the weight's gradient, nor the weight's its own.
            idle = None if self.mask is None else ~self.mask[chunk.at].unsqueeze(1)
            if idle is not None:
                chunk = chunk._replace(hidden=chunk.hidden.masked_fill(idle, 0))
            total = None if grad_hidden is None else self.new_sum(chunk)
            for span in self.spans:
                rest = self.start + span.start, *own
                grad_logits = gradient_of(chunk, span, rest).to(call.product)
                if total is not None:
                    multiply(total, grad_logits, self.weight[span], span.start > 0)
                if grad_weight is not None:
                    multiply(grad_weight[span], grad_logits.T, chunk.hidden, number > 0)
                if grad_bias is not None:
                    grad_bias[span] += grad_logits.sum(0, dtype=call.product)
            if grad_hidden is not None and total is not None:
                total = total if idle is None else total.masked_fill_(idle, 0)
                grad_hidden[chunk.at] = total.to(grad_hidden.dtype)
        return [grad_hidden, grad_weight, grad_bias]


def _part(x: Tensor | None, at: Index) -> Tensor | None:
    return None if x is None else x[at]


def _gather(hidden: Tensor, at: Index) -> Tensor:
    if hidden.dim() <= 2 or hidden.is_contiguous():
        return hidden.reshape(-1, hidden.shape[-1])[at]
    # Flattening `hidden[:, :-1]` would copy all of it.
    flat = torch.arange(at.start, at.stop, device=hidden.device) if isinstance(at, slice) else at
    index = []
    for size in reversed(hidden.shape[:-1]):
        index.append(flat % size)
        flat = flat // size
    return hidden[tuple(reversed(index))]


def _adding(dtype: torch.dtype, terms: int) -> torch.dtype:
    return dtype if terms == 1 else torch.promote_types(dtype, torch.float32)
