"""The driver: large matrix products, and a formula's kernels on each tile of their logits.

A chunk is some positions, and a tile is a chunk's logits for some of the vocabulary. Forward
carries the formula's sums from tile to tile. Backward turns each tile into its gradient, and
multiplies that into the layer's gradients.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext.ops.output_layer import _plan
from rlhf_ext.ops.output_layer._call import Call, Index, Layer, TiledFormula
from rlhf_ext.ops.output_layer._positions import Positions, gather
from rlhf_ext.ops.output_layer._products import multiply, project
from rlhf_ext.ops.vocabulary import Gradients, Partial


class Tile(NamedTuple):
    """The memory for a chunk's logits, for the ids in `span` of this rank's weight."""

    span: slice
    start: int  # Its first id in the whole vocabulary.
    logits: Tensor
    teacher_logits: Tensor | None


class Chunk(NamedTuple):
    """Some positions, with their hidden states, their part of the formula and their tiles."""

    begin: int  # Among the positions that are computed.
    at: Index  # Among all positions.
    hidden: Tensor
    teacher_hidden: Tensor | None
    formula: Any  # With a mask only if idle positions were not dropped.
    tiles: list[Tile]


class Upstream(NamedTuple):
    """What a formula's backward needs beside the logits, with a row for each position."""

    state: Sequence[Any]
    grads: Sequence[Any]

    def at(self, index: Index) -> "Upstream":
        """The same for only those positions."""
        state = [_part(x, index) for x in self.state]
        return Upstream(state, [_part(x, index) for x in self.grads])


class Walk:
    """One pass over the tiles of some positions. A tile is as wide as suits `rows` of them."""

    def __init__(self, call: Call, positions: Positions, rows: int | None = None) -> None:
        self.call, self.positions = call, positions
        self.layer, self.teacher = call.layer.cast(), call.teacher and call.teacher.cast()
        self.spans = _plan.spans(call, positions.count if rows is None else rows)

    def chunks(
        self, begin: int, end: int, held: int = 0, kept: Tensor | None = None
    ) -> Iterator[Chunk]:
        """The chunks from one of the computed positions to another.

        Args:
            held: a chunk has this many positions, and its tiles lie one after another. With 0, each
                tile takes the place of the last.
            kept: memory for the student's tiles of all these positions.
        """
        rows = min(held or _plan.CHUNK_ROWS, max(end - begin, 1))
        width = (sum if held else max)(span.stop - span.start for span in self.spans)
        own, teachers = (
            layer and _backend.empty(layer.weight, (rows * width,), layer.logits)
            for layer in (self.layer if kept is None else None, self.teacher)
        )
        offset = 0 if self.call.shard is None else self.call.shard.start
        for first in range(begin, end, rows):
            count, tiles = min(rows, end - first), []
            for span in self.spans:
                if kept is None:
                    logits = tile_of(own, count, span, held)
                else:
                    logits = tile_of(kept, end - begin, span).narrow(0, first - begin, count)
                teacher_logits = self.teacher and tile_of(teachers, count, span, held)
                tiles.append(Tile(span, offset + span.start, logits, teacher_logits))
            at, mask = self.positions.between(first, first + count)
            hidden = gather(self.layer, at), self.teacher and gather(self.teacher, at)
            yield Chunk(first, at, *hidden, self.call.formula.at(at, mask), tiles)

    def compute(self, chunk: Chunk, tile: Tile, rows: int | None = None) -> None:
        """Writes the student's logits into a tile, or only those of its first `rows`."""
        _project(self.layer, chunk.hidden, tile.logits, tile.span, rows)

    def teach(self, chunk: Chunk, tile: Tile, rows: int | None = None) -> TiledFormula:
        """Writes the teacher's logits likewise, if any. Returns the formula for those rows."""
        formula = chunk.formula
        if rows is not None:
            formula = formula.at(slice(rows), _part(formula.mask, slice(rows)))
        if self.teacher is None:
            return formula
        given = self.teacher, chunk.teacher_hidden, tile.teacher_logits
        return formula.against(_project(*given, tile.span, rows))

    def _outcome(self, chunk: Chunk) -> Partial:
        """The formula's outcome for a chunk. If it reads twice, the tiles must be held."""
        shard, size, own = self.call.shard, len(self.layer.weight), None
        whole = shard is None and len(self.spans) == 1
        for tile in chunk.tiles:
            self.compute(chunk, tile)
            own = self.teach(chunk, tile).forward(tile.logits, None if whole else tile.start, own)
        assert own
        own = own if whole else chunk.formula.finished(own, 1, shard, size)
        if not chunk.formula.reads_twice():
            return own
        formula, own = chunk.formula.after(own), None
        for tile in chunk.tiles:
            own = bound(formula, tile).forward(tile.logits, tile.start, own)
        assert own
        return formula.finished(own, 1, shard, size)

    def forward(
        self, chunks: Iterable[Chunk], after_chunk: Callable[[Chunk, Partial], None] | None = None
    ) -> Partial:
        """The formula's outcome at all positions, with 0 at those that are left out."""
        total, outcome = self.positions.total, None
        for chunk in chunks:
            own = self._outcome(chunk)
            if len(chunk.hidden) == total:
                outcome = own
            else:
                outcome = outcome or self._zeros()
                pairs = zip(itertools.chain(*outcome), itertools.chain(*own), strict=True)
                for output, part in pairs:
                    output[chunk.at] = part
            if after_chunk:
                after_chunk(chunk, own)
            del chunk  # Its tiles may be freed before the next are made.
        return outcome or self._zeros()

    def _zeros(self) -> Partial:
        outcome = self.call.formula.empty(self.call.no_logits(self.positions.total))
        for x in itertools.chain(*outcome):
            x.zero_()
        return outcome

    def new_sum(self, chunk: Chunk) -> Tensor:
        """Memory in which the tiles' gradients for a chunk's hidden states add up."""
        return torch.empty_like(chunk.hidden, dtype=_adding(chunk.hidden.dtype, len(self.spans)))

    def backward(
        self,
        state: Sequence[Tensor],
        grads: Gradients,
        wanted: Sequence[bool],
        gradient_of: Callable[[Chunk, Tile, Upstream], Tensor],
    ) -> list[Tensor | None]:
        """The wanted gradients of hidden, weight and bias.

        `gradient_of` gives the gradient to a tile's logits, from the chunk's state and grads.
        """
        (hidden, weight, _, product, _), (total, count, _, mask) = self.layer, self.positions
        size, width = weight.shape
        adding = _adding(product, -(-count // _plan.CHUNK_ROWS))
        grad_hidden = None
        grad_weight = _backend.empty(hidden, (size, width), adding) if wanted[1] else None
        grad_bias = hidden.new_zeros(size, dtype=_adding(product, 2)) if wanted[2] else None
        if grad_weight is not None and not count:
            grad_weight.zero_()
        for chunk in self.chunks(0, count):
            upstream = Upstream(state, grads).at(chunk.at)
            # An idle position's NaN must not reach the weight's gradient, nor the weight's its own.
            idle = None if mask is None else ~mask[chunk.at].unsqueeze(1)
            if idle is not None:
                chunk = chunk._replace(hidden=chunk.hidden.masked_fill(idle, 0))
            summed = self.new_sum(chunk) if wanted[0] else None
            for tile in chunk.tiles:
                span, grad_logits = tile.span, gradient_of(chunk, tile, upstream).to(product)
                if summed is not None:
                    multiply(summed, grad_logits, weight[span], span.start > 0)
                if grad_weight is not None:
                    multiply(grad_weight[span], grad_logits.T, chunk.hidden, chunk.begin > 0)
                if grad_bias is not None:
                    grad_bias[span] += grad_logits.sum(0, dtype=product)
            if summed is None:
                continue
            summed = (summed if idle is None else summed.masked_fill_(idle, 0)).to(hidden.dtype)
            if len(summed) == total:
                grad_hidden = summed
            else:
                grad_hidden = hidden.new_zeros(total, width) if grad_hidden is None else grad_hidden
                grad_hidden[chunk.at] = summed
        if wanted[0] and grad_hidden is None:
            grad_hidden = hidden.new_zeros(total, width)
        return [grad_hidden, grad_weight, grad_bias]


def tile_of(memory: Any, rows: int, span: slice, held: int = 1) -> Tensor:
    """The tile for the ids in `span`, in flat `memory`."""
    columns = span.stop - span.start
    return memory.narrow(0, rows * span.start if held else 0, rows * columns).view(rows, columns)


def bound(formula: Any, tile: Tile) -> TiledFormula:
    """A chunk's formula for a tile that is already computed."""
    return formula if tile.teacher_logits is None else formula.against(tile.teacher_logits)


def _project(layer: Layer, hidden: Any, logits: Any, span: slice, rows: int | None) -> Tensor:
    if rows is not None:
        hidden, logits = hidden[:rows], logits[:rows]
    project(logits, hidden, layer.weight[span], _part(layer.bias, span))
    return logits


def _part(x: Tensor | None, at: Index) -> Tensor | None:
    return None if x is None else x[at]


def _adding(dtype: torch.dtype, terms: int) -> torch.dtype:
    return dtype if terms == 1 else torch.promote_types(dtype, torch.float32)
