"""The ways to the output layer's gradients, which differ in what forward keeps for backward.

A call's time goes into matrix products of the weight's size. Forward takes one for each layer, and
the gradients of hidden and weight take one each. Logits that were not kept take forward's products
again. These are the products for a position, with every input trained unless the way says not:

    way                 keeps                      log-probs  divergence  chosen for
    Recompute           only the formula's sums        4          6       what does not fit
    KeepLogits          the student's logits           3          5       what fits in keep_bytes
    KeepLogitGradient   the gradient to the logits                4       the same, with a teacher
    KeepHiddenGradient  the gradient to hidden         2          3       a frozen weight
    AtOnce              both layers' logits            3          4       a call of one tile
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext.ops.output_layer import _plan
from rlhf_ext.ops.output_layer._call import Call, Index, shaped
from rlhf_ext.ops.output_layer._positions import Positions, positions_in
from rlhf_ext.ops.output_layer._products import multiply
from rlhf_ext.ops.output_layer._tiles import Chunk, Tile, Upstream, Walk, bound, tile_of
from rlhf_ext.ops.vocabulary import Gradients, Partial, outcome_of

Found = Sequence[Tensor | None]  # The gradients of hidden, weight and bias; None where not wanted.


class Way:
    """A forward and its backward, for a call whose formula has one axis of positions."""

    keeps_cast_weight = False  # Whether the weight is cast once, and kept for backward.

    @classmethod
    def forward(cls, call: Call) -> Partial:
        """The results, and as their state all that `backward` gets as `saved`."""
        raise NotImplementedError

    @classmethod
    def backward(cls, call: Call, saved: Sequence[Tensor], grads: Gradients, wanted: Any) -> Found:
        """This rank's gradients, in any dtype. That of hidden is `[positions, width]`."""
        raise NotImplementedError


def input_gradients(
    call: Call, way: type[Way], saved: Sequence[Tensor], grads: Gradients, wanted: Sequence[bool]
) -> list[Tensor]:
    """The wanted gradients among hidden, weight and bias, each in its input's shape and dtype."""
    found = way.backward(call, saved, grads, wanted)
    if call.shard is not None and found[0] is not None:
        dist.all_reduce(found[0], group=call.shard.group)
    # Detached, as autograd will not add to a view in place: with tied embeddings, that would cost
    # a third tensor of the weight's size.
    pairs: Any = zip(found, call.layer.inputs(), strict=True)
    return [shaped(g, x.shape, x.dtype).detach() for g, x in pairs if g is not None]


class Recompute(Way):
    """Keeps no logits, so backward computes them all again."""

    @classmethod
    def forward(cls, call: Call) -> Partial:
        positions = positions_in(call, call.formula.mask)
        held = _plan.held_rows(call) if call.formula.reads_twice() else 0
        walk = Walk(call, positions, min(positions.count, held) if held else None)
        return walk.forward(walk.chunks(0, positions.count, held))

    @classmethod
    def backward(cls, call: Call, saved: Sequence[Tensor], grads: Gradients, wanted: Any) -> Found:
        walk = Walk(call, positions_in(call, call.formula.active(grads)))

        def gradient_of(chunk: Chunk, tile: Tile, upstream: Upstream) -> Tensor:
            walk.compute(chunk, tile)
            return walk.teach(chunk, tile).backward_(tile.logits, tile.start, *upstream)

        return walk.backward(saved, grads, wanted, gradient_of)


class _Kept(NamedTuple):
    """What forward kept of a tile: nothing of its first `missing` rows, then `memory[among]`."""

    memory: Tensor
    among: Index
    missing: int


class KeepLogits(Way):
    """Keeps the student's logits for the last positions, as many as fit in `keep_bytes`."""

    keeps_cast_weight = True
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
        positions, fresh, places = _find_kept(call, call.formula.active(grads), rows)
        walk = _walk_keeping(call, positions, rows)

        def gradient_of(chunk: Chunk, tile: Tile, upstream: Upstream) -> Tensor:
            begin, end = chunk.begin - fresh, chunk.begin - fresh + len(chunk.hidden)
            span = slice(max(begin, 0), max(end, 0))
            among = span if places is None else places[span]
            missing = len(chunk.hidden) - (span.stop - span.start)
            own = _Kept(tile_of(kept, rows, tile.span), among, missing)
            return cls.restore(walk, chunk, tile, own, upstream)

        return walk.backward(state, grads, wanted, gradient_of)

    @staticmethod
    def keep(chunk: Chunk, own: Partial) -> None:
        """Turns a chunk's logits into what is kept."""

    @staticmethod
    def restore(walk: Walk, chunk: Chunk, tile: Tile, kept: _Kept, upstream: Upstream) -> Tensor:
        """The gradient to a tile's logits."""
        memory, among, missing = kept
        formula = walk.teach(chunk, tile)
        if not missing and isinstance(among, slice) and not _backend.on_host(memory):
            # Out of place, as backward may run again. On a CPU new memory costs more than a copy.
            return formula.backward(memory[among], tile.start, *upstream)
        if missing:
            walk.compute(chunk, tile, missing)
        if isinstance(among, slice):
            tile.logits[missing:] = memory[among]
        else:
            torch.index_select(memory, 0, among, out=tile.logits[missing:])
        return formula.backward_(tile.logits, tile.start, *upstream)


class KeepLogitGradient(KeepLogits):
    """Keeps each result's gradient in place of its logits, so backward needs no teacher."""

    holds = True

    @staticmethod
    def keep(chunk: Chunk, own: Partial) -> None:
        for tile in chunk.tiles:
            _differentiate(chunk, tile, own)

    @staticmethod
    def restore(walk: Walk, chunk: Chunk, tile: Tile, kept: _Kept, upstream: Upstream) -> Tensor:
        memory, among, missing = kept
        if missing:
            walk.compute(chunk, tile, missing)
            formula = walk.teach(chunk, tile, missing)
            formula.backward_(tile.logits[:missing], tile.start, *upstream.at(slice(missing)))
        out = tile.logits[missing:]
        if isinstance(among, slice):
            unscaled = memory[among]
        else:
            unscaled = torch.index_select(memory, 0, among, out=out)
        torch.mul(unscaled, upstream.grads[0][missing:, None], out=out)
        if chunk.formula.mask is not None:  # An idle position's 0 times a NaN.
            out.masked_fill_(~chunk.formula.mask[missing:, None], 0)
        return tile.logits


class KeepHiddenGradient(Way):
    """Under a frozen weight, keeps each result's gradient to its hidden state."""

    @classmethod
    def forward(cls, call: Call) -> Partial:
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

    @classmethod
    def backward(cls, call: Call, saved: Sequence[Tensor], grads: Any, wanted: Any) -> Found:
        grad_hidden = torch.mul(saved[0], grads[0].unsqueeze(1), out=torch.empty_like(saved[0]))
        return grad_hidden.masked_fill_(~call.formula.active(grads).unsqueeze(1), 0), None, None


class AtOnce(Way):
    """Keeps all logits, from one product a layer, with no loop over tiles.

    That saves about half of the time in Python, which a GPU waits for in so small a call. On a CPU
    it gains only with a toy vocabulary.
    """

    @classmethod
    def forward(cls, call: Call) -> Partial:
        logits = [F.linear(_matrix(x.hidden), x.weight, x.bias) for x in call.layers()]
        formula = call.formula if call.teacher is None else call.formula.against(logits[1])
        results, state = outcome_of(formula, logits[0], None)
        return Partial(results, (*logits, *state))

    @classmethod
    def backward(cls, call: Call, saved: Sequence[Tensor], grads: Gradients, wanted: Any) -> Found:
        logits, *state = saved
        formula = call.formula if call.teacher is None else call.formula.against(state.pop(0))
        grad_logits, weight = formula.backward(logits, None, state, grads), call.layer.weight
        # An idle position's NaN must not reach the weight's gradient, nor the weight's its own.
        active = formula.active(grads).unsqueeze(1)
        found: list[Tensor | None] = [None] * 3
        if wanted[0]:  # `out=` keeps autocast out of the products.
            found[0] = torch.mm(grad_logits, weight, out=weight.new_empty(0)).where(active, 0)
        if wanted[1]:
            hidden = _matrix(call.layer.hidden).where(active, 0)
            found[1] = torch.mm(grad_logits.T, hidden, out=weight.new_empty(weight.shape))
        if wanted[2]:
            found[2] = grad_logits.sum(0, dtype=weight.dtype)
        return found


def choose(call: Call, trained: bool) -> type[Way]:
    """The way with the fewest products among those that fit in memory."""
    hidden, weight, bias = call.layer.inputs()
    eager = _backend.has_values(hidden)
    if eager and _is_one_tile(call, trained):
        return AtOnce
    if not trained:
        return Recompute
    fitting = _plan.kept_rows(call) if eager else 0
    # Forward can make the gradient of one number a position, for backward to scale. Not in float16:
    # forward does not know the loss scale, without which small gradients underflow.
    in_float16 = torch.float16 in (call.layer.product, hidden.dtype)
    gradient_in_forward = not in_float16 and call.formula.is_scalar(hidden.dim() - 1)
    frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    if gradient_in_forward and frozen:
        # Log-probs take two products either way. From kept logits, backward can also leave out the
        # positions that get no gradient.
        if call.teacher is None and fitting > 0 and _all_fit(call, fitting):
            return KeepLogits
        return KeepHiddenGradient
    if fitting == 0:
        return Recompute
    return KeepLogitGradient if gradient_in_forward and call.teacher is not None else KeepLogits


def _all_fit(call: Call, rows: int) -> bool:
    """Whether forward computes at most `rows` positions, as far as is known without a wait."""
    count, mask = call.layer.positions(), call.formula.mask
    if count > rows and mask is not None and _backend.on_host(mask) and _plan.drops(call):
        count = int(mask.bool().count_nonzero())
    return count <= rows


def _is_one_tile(call: Call, trained: bool) -> bool:
    """Whether a call is one tile, with nothing to drop, cast or merge."""
    if call.shard is not None:
        return False
    if (trained or call.formula.mask is not None) and _plan.drops(call):
        return False
    count, held = call.layer.positions(), 0
    for hidden, weight, bias, product, logits in call.layers():
        if not hidden.dtype == weight.dtype == product == logits:
            return False
        if bias is not None and bias.dtype != logits:
            return False
        held += count * weight.shape[0] * logits.itemsize
    if trained and held > call.keep_bytes:
        return False
    return held <= _plan.tile_bytes(call) and not _plan.is_unaligned(call, count)


def _matrix(hidden: Tensor) -> Tensor:
    return (hidden if hidden.dim() == 2 else hidden.reshape(-1, hidden.shape[-1])).contiguous()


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
