"""The ways to the output layer's gradients, which differ in what forward keeps for backward.

The gradients take two products, or one under a frozen weight. What is not kept takes forward's
products a second time.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext.ops.output_layer import _plan
from rlhf_ext.ops.output_layer._call import Call, Index
from rlhf_ext.ops.output_layer._positions import Positions, positions_in
from rlhf_ext.ops.output_layer._products import multiply
from rlhf_ext.ops.output_layer._tiles import Chunk, Tile, Walk, bound, tile_of
from rlhf_ext.ops.vocabulary import Gradients, Partial, outcome_of, over_logits

Found = Sequence[Tensor | None]  # The gradients of hidden, weight and bias; None where not wanted.


class Recompute:
    """Keeps no logits, so backward computes them all again."""

    @staticmethod
    def forward(call: Call) -> Partial:
        """The results, and as their state all that `backward` gets as `saved`."""
        positions = positions_in(call, call.formula.mask)
        held = _plan.held_rows(call) if call.formula.reads_twice() else 0
        walk = Walk(call, positions, min(positions.count, held) if held else None)
        return walk.forward(walk.chunks(0, positions.count, held))

    @staticmethod
    def backward(call: Call, saved: Sequence[Tensor], grads: Gradients, wanted: Any) -> Found:
        walk = Walk(call, positions_in(call, call.formula.active(grads, 1)))

        def gradient_of(chunk: Chunk, tile: Tile, *rest: Any) -> Tensor:
            walk.compute(chunk, tile)
            return walk.teach(chunk, tile).backward_(tile.logits, tile.start, *rest)

        return walk.backward(saved, grads, wanted, gradient_of)


class KeepLogits:
    """Keeps the student's logits for the last positions, as many as fit in `keep_bytes`."""

    holds = False  # Whether `keep` needs all of a chunk's tiles together.

    @classmethod
    def forward(cls, call: Call) -> Partial:
        positions, twice = positions_in(call, call.formula.mask), call.formula.reads_twice()
        rows = min(positions.count, _plan.kept_rows(call))
        walk, fresh = _walk_keeping(call, positions, rows), positions.count - rows
        kept = _backend.empty(
            call.layer.weight, (rows * len(call.layer.weight),), call.layer.logits
        )
        held = _plan.held_rows(call, keeping=True) if twice or cls.holds else 0
        chunks = itertools.chain(
            walk.chunks(0, fresh, held if twice else 0),
            walk.chunks(fresh, positions.count, held, kept),
        )

        def keep(chunk: Chunk, own: Partial) -> None:
            if chunk.begin >= fresh:
                cls.keep(chunk, own)

        results, state = walk.forward(chunks, keep)
        return Partial(results, (*state, kept))

    @classmethod
    def backward(cls, call: Call, saved: Sequence[Tensor], grads: Gradients, wanted: Any) -> Found:
        *state, kept = saved
        rows = len(kept) // len(call.layer.weight)
        positions, fresh, places = _find_kept(call, call.formula.active(grads, 1), rows)
        walk = _walk_keeping(call, positions, rows)

        def gradient_of(chunk: Chunk, tile: Tile, *rest: Any) -> Tensor:
            begin, end = chunk.begin - fresh, chunk.begin - fresh + len(chunk.hidden)
            span = slice(max(begin, 0), max(end, 0))
            among = span if places is None else places[span]
            missing = len(chunk.hidden) - (span.stop - span.start)
            return cls.restore(
                walk, chunk, tile, missing, tile_of(kept, rows, tile.span), among, *rest
            )

        return walk.backward(state, grads, wanted, gradient_of)

    @staticmethod
    def keep(chunk: Chunk, own: Partial) -> None:
        """Turns a chunk's logits into what is kept."""

    @staticmethod
    def restore(
        walk: Walk, chunk: Chunk, tile: Tile, missing: int, kept: Tensor, among: Index, *rest: Any
    ) -> Tensor:
        """A tile's gradient. Its first `missing` rows were not kept; the rest is `kept[among]`."""
        formula = walk.teach(chunk, tile)
        if not missing and isinstance(among, slice) and not _backend.on_host(kept):
            # Out of place, as backward may run again. On a CPU new memory costs more than a copy.
            return formula.backward(kept[among], tile.start, *rest)
        if missing:
            walk.compute(chunk, tile, missing)
        if isinstance(among, slice):
            tile.logits[missing:] = kept[among]
        else:
            torch.index_select(kept, 0, among, out=tile.logits[missing:])
        return formula.backward_(tile.logits, tile.start, *rest)


class KeepLogitGradient(KeepLogits):
    """Keeps each result's gradient to its logits in their place, which spares the teacher's too."""

    holds = True

    @staticmethod
    def keep(chunk: Chunk, own: Partial) -> None:
        for tile in chunk.tiles:
            _differentiate(chunk, tile, own)

    @staticmethod
    def restore(
        walk: Walk, chunk: Chunk, tile: Tile, missing: int, kept: Tensor, among: Index, *rest: Any
    ) -> Tensor:
        out, upstream = tile.logits[missing:], rest[1][0]
        if missing:
            walk.compute(chunk, tile, missing)
            first: Any = [[x if x is None else x[:missing] for x in tensors] for tensors in rest]
            walk.teach(chunk, tile, missing).backward_(tile.logits[:missing], tile.start, *first)
        kept = (
            kept[among] if isinstance(among, slice) else torch.index_select(kept, 0, among, out=out)
        )
        torch.mul(kept, upstream[missing:, None], out=out)
        if chunk.formula.mask is not None:  # An idle position's 0 times a NaN.
            out.masked_fill_(~chunk.formula.mask[missing:, None], 0)
        return tile.logits


class KeepHiddenGradient:
    """Under a frozen weight, keeps each result's gradient to its hidden state."""

    @staticmethod
    def forward(call: Call) -> Partial:
        positions, hidden = positions_in(call, call.formula.mask), call.layer.hidden
        held = _plan.held_rows(call)
        walk = Walk(call, positions, min(positions.count, held))
        kept = hidden.new_zeros(positions.total, hidden.shape[-1])

        def keep(chunk: Chunk, own: Partial) -> None:
            total, weight = walk.new_sum(chunk), walk.layer.weight
            for tile in chunk.tiles:
                grad_logits = _differentiate(chunk, tile, own).to(weight.dtype)
                multiply(total, grad_logits, weight[tile.span], tile.span.start > 0)
            kept[chunk.at] = total.to(kept.dtype)

        return Partial(walk.forward(walk.chunks(0, positions.count, held), keep).results, (kept,))

    @staticmethod
    def backward(call: Call, saved: Sequence[Tensor], grads: Any, wanted: Any) -> Found:
        grad_hidden = torch.mul(saved[0], grads[0].unsqueeze(1), out=torch.empty_like(saved[0]))
        return grad_hidden.masked_fill_(~call.formula.active(grads, 1).unsqueeze(1), 0), None, None


class AtOnce:
    """Keeps all logits, from one product: for calls so small that Python's own time counts."""

    @staticmethod
    def _logits(call: Call) -> tuple[list[Tensor], Any]:
        logits = [F.linear(x.hidden.contiguous(), x.weight, x.bias) for x in call.layers()]
        return logits, call.formula if call.teacher is None else call.formula.against(logits[1])

    @staticmethod
    def by_autograd(call: Call) -> Any:
        """The results, with torch's own backward for the product, which is quicker than ours.

        That would multiply an idle position's 0 by any NaN, so it gives None unless all is finite.
        """
        if call.layer.hidden.is_inference() or call.layer.weight.is_inference():
            return None  # Autograd cannot save these.
        (logits, *_), formula = AtOnce._logits(call)
        return (
            over_logits(formula, logits, None, True)
            if math.isfinite(logits.detach().sum())
            else None
        )

    @staticmethod
    def forward(call: Call) -> Partial:
        logits, formula = AtOnce._logits(call)
        results, state = outcome_of(formula, logits[0], None)
        return Partial(results, (*logits, *state))

    @staticmethod
    def backward(call: Call, saved: Sequence[Tensor], grads: Gradients, wanted: Any) -> Found:
        (logits, *state), (hidden, weight, *_), formula = saved, call.layer, call.formula
        if call.teacher is not None:
            formula = formula.against(state.pop(0))
        grad_logits = formula.backward(logits, None, state, grads).view(-1, weight.shape[0])
        keep = formula.active(grads, hidden.dim() - 1).unsqueeze(-1)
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
    layer, mask = call.layer, call.formula.mask
    hidden, weight, bias = layer.inputs()
    count, eager = layer.positions(), _backend.has_values(hidden)
    if eager and _is_simple(call, count, trained):
        return AtOnce
    if not trained:
        return Recompute
    # Forward does not know the loss scale, without which small gradients underflow in float16.
    ahead = torch.float16 not in (layer.product, hidden.dtype)
    ahead = ahead and call.formula.is_scalar(hidden.dim() - 1)
    frozen = ahead and not (weight.requires_grad or (bias is not None and bias.requires_grad))
    fitting = _plan.kept_rows(call) if eager else 0
    if frozen:
        # Where all logits fit, backward can leave out the positions that get no gradient.
        if fitting == 0 or call.teacher is not None:
            return KeepHiddenGradient
        if count > fitting and mask is not None and _backend.on_host(mask) and _plan.drops(call):
            count = int(mask.bool().count_nonzero())
        return KeepLogits if count <= fitting else KeepHiddenGradient
    if fitting == 0:
        return Recompute
    return KeepLogitGradient if ahead and call.teacher is not None else KeepLogits


def _is_simple(call: Call, count: int, trained: bool) -> bool:
    """Whether a call is one tile, with nothing to drop, cast or merge."""
    held = 0
    for hidden, weight, bias, product, logits in call.layers():
        if not hidden.dtype == weight.dtype == product == logits:
            return False
        if bias is not None and bias.dtype != logits:
            return False
        held += count * weight.shape[0] * logits.itemsize
    return (
        call.shard is None
        and held <= _plan.tile_bytes(call)
        and (held <= call.keep_bytes or not trained)
        and not ((trained or call.formula.mask is not None) and _plan.drops(call))
        and not _plan.is_unaligned(call, count)
    )


def _differentiate(chunk: Chunk, tile: Tile, own: Partial) -> Tensor:
    """Overwrites a tile with the gradient of each position's result."""
    ones = [torch.ones_like(own.results[0])]
    return bound(chunk.formula, tile).backward_(tile.logits, tile.start, own.state, ones)


def _walk_keeping(call: Call, positions: Positions, rows: int) -> Walk:
    """A walk whose tiles are the same in forward and backward, whatever positions each drops."""
    return Walk(call, positions, rows if rows < _plan.kept_rows(call) else positions.total)


def _find_kept(call: Call, active: Tensor, rows: int) -> tuple[Positions, int, Tensor | None]:
    """Finds which of backward's positions forward has kept, in a buffer of `rows` rows.

    Returns the positions, how many of them come before the kept ones, and each kept one's row in
    the buffer. The last is None if backward needs every row.
    """
    total, mask = len(active), call.formula.mask
    if not _plan.drops(call):
        return positions_in(call, active), total - rows, None
    # Forward computed the unmasked positions, and kept the last of those.
    counted = (torch.ones_like(active) if mask is None else mask).cumsum(0)
    places = counted - counted[-1:] + (rows - 1)
    count, found = torch.stack([active.sum(), (active & (places >= 0)).sum()]).tolist()
    positions = positions_in(call, active, count)
    at, _ = positions.between(count - found, count)
    return positions, count - found, None if found == rows else places[at]
