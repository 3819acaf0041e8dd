"""`linear_logprobs` a tile of logits at a time: large matrix products around the logits kernels.

A chunk is some positions, and a tile is a chunk's logits for some of the vocabulary. Forward
carries each position's softmax from tile to tile. Backward turns each tile into its gradient, in
place, and multiplies that into the layer's gradients.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext.ops._layer import Layer, Method, busy
from rlhf_ext.ops._products import multiply, project, widens_inside
from rlhf_ext.ops._shards import check_sharded_ids, merge_shards
from rlhf_ext.ops._targets import Targets
from rlhf_ext.ops._vocabulary import empty_results, run_kernel

# Positions in a chunk. With one chunk, the weight's gradient needs no float32 copy to add up in.
CHUNK_ROWS = 8192
# Bytes of a tile. A CPU keeps its tile near the cache, and a GPU wants few, large launches.
TILE_BYTES = {"cpu": 32 << 20, "cuda": 256 << 20}
# Bytes of logits held at once, where a chunk needs all of its tiles together.
HELD_BYTES = 256 << 20
# Tiles are a multiple of this wide, and chunks that are held of this long.
MULTIPLE = 128
# cuBLAS's fast 16-bit kernels need rows of a multiple of 16 bytes. From this many positions on, it
# pays to give the last few ids of an odd vocabulary a tile of their own.
ALIGN_FROM = 128
# With fewer multiply-adds than this, dropping idle positions takes longer than computing them.
DROP_ABOVE = 1 << 23

Index = slice | Tensor


class _Chunk(NamedTuple):
    at: Index  # Its positions, among all.
    hidden: Tensor
    targets: Targets  # With a mask only if idle positions were not dropped.


def drops(layer: Layer) -> bool:
    """Whether idle positions are left out of the products, rather than zeroed."""
    # The ranks of a sharded vocabulary must agree, whatever their slices.
    large = layer.shard is not None or layer.hidden.numel() * layer.weight.shape[0] > DROP_ABOVE
    return layer.may_wait and large


def is_unaligned(layer: Layer, rows: int) -> bool:
    """Whether the last few ids need a tile of their own."""
    odd = layer.product.itemsize == 2 and layer.weight.shape[0] % 8 != 0
    return odd and rows >= ALIGN_FROM and not _backend.on_host(layer.weight)


def _positions(layer: Layer, keep: Tensor | None) -> tuple[Tensor | None, Tensor | None, int]:
    """The positions to compute, or None for all; the mask that is left to apply; their number."""
    total = len(layer.targets.tokens)
    if keep is None or not drops(layer):
        return None, keep, total
    kept = keep.nonzero().squeeze(1)
    return None if len(kept) == total else kept, None, len(kept)


def _chunks(layer: Layer, kept: Tensor | None, mask: Tensor | None, rows: int) -> Iterator[_Chunk]:
    tokens, support = layer.targets[:2]
    count = len(tokens if kept is None else kept)
    for begin in range(0, count, rows):
        span = slice(begin, min(begin + rows, count))
        at = span if kept is None else kept[span]
        targets = Targets(tokens[at], _part(support, at), _part(mask, at), *layer.targets[3:])
        yield _Chunk(at, _gather(layer.hidden, at).to(layer.product).contiguous(), targets)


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


class _Tiles:
    """Splits the vocabulary into tiles for chunks of up to `rows`, and has their memory.

    If `held`, a chunk's tiles lie one after another. Otherwise each takes the place of the last.
    """

    def __init__(self, layer: Layer, rows: int, held: bool, memory: Tensor | None = None) -> None:
        self.weight, self.bias = layer.operands()
        self.held, self.start = held, 0 if layer.shard is None else layer.shard.start
        size, width = self.weight.shape
        kind = "cpu" if _backend.on_host(self.weight) else "cuda"
        # A tile of the weight that is widened counts as much as one of logits.
        widened = layer.logits != layer.product and not widens_inside(self.weight)
        each = max(rows, width * widened, 1) * layer.logits.itemsize
        columns = max(TILE_BYTES[kind] // each // MULTIPLE, 1) * MULTIPLE
        cuts = {*range(0, size, columns), size}
        if is_unaligned(layer, rows):
            cuts.add(size - size % 8)
        self.spans = [slice(*ends) for ends in itertools.pairwise(sorted(cuts))]
        if memory is None:
            elements = rows * (size if held else min(size, columns))
            memory = self.weight.new_empty(elements, dtype=layer.logits)
        self.memory = memory

    def view(self, rows: int, span: slice) -> Tensor:
        columns = span.stop - span.start
        return self.memory.narrow(0, rows * span.start * self.held, rows * columns).view(
            rows, columns
        )

    def compute(self, hidden: Tensor, span: slice) -> Tensor:
        logits = self.view(len(hidden), span)
        project(logits, hidden, self.weight[span], _part(self.bias, span))
        return logits

    def differentiate(self, logits: Tensor, span: slice, chunk: _Chunk, *rest: object) -> Tensor:
        """Overwrites a tile with its gradient, and returns that in the product's dtype."""
        start = self.start + span.start
        _backend.ops.token_logprobs_backward_(logits, *chunk.targets, start, *rest)
        return logits.to(self.weight.dtype)

    def new_sum(self, chunk: _Chunk) -> Tensor:
        """Memory in which the tiles' gradients for a chunk's hidden states add up."""
        return torch.empty_like(chunk.hidden, dtype=_adding(chunk.hidden.dtype, len(self.spans)))


def _adding(dtype: torch.dtype, terms: int) -> torch.dtype:
    return dtype if terms == 1 else torch.promote_types(dtype, torch.float32)


def _held_rows(layer: Layer) -> int:
    """The positions in a chunk whose tiles are held. It may always be as large as the weight."""
    size, width = layer.weight.shape
    # The ranks of a sharded vocabulary must agree, whatever their slices.
    fitting = MULTIPLE * 8 if layer.shard else HELD_BYTES // (size * layer.logits.itemsize)
    rows = max(fitting, width * layer.product.itemsize // layer.logits.itemsize, 1)
    return rows if rows < MULTIPLE else rows - rows % MULTIPLE


def chunk_rows(layer: Layer, frozen: bool) -> int:
    """The most positions in a chunk. `frozen` says whether the call suits KEEP_SLOPES."""
    return min(_held_rows(layer), CHUNK_ROWS) if frozen else CHUNK_ROWS


def forward(layer: Layer, method: Method) -> tuple[Tensor, ...]:
    """The outputs of the compiled `token_logprobs`, and then what `method` keeps."""
    kept, mask, count = _positions(layer, layer.targets.mask)
    rows = chunk_rows(layer, method == Method.KEEP_SLOPES)
    tiles = _Tiles(layer, min(rows, count), method != Method.RECOMPUTE)
    total, width = len(layer.targets.tokens), layer.hidden.shape[-1]
    # A kernel that sees the whole vocabulary checks the ids. A GPU finds no logit for a bad one.
    whole = layer.shard is None and len(tiles.spans) == 1
    if layer.shard is not None or (not whole and _backend.on_host(layer.hidden)):
        validity = check_sharded_ids(layer.targets, 2, layer.shard, len(layer.weight))

    outputs: Sequence[Tensor] = ()
    if kept is not None or not 0 < count <= rows:
        like = tiles.memory.new_empty(total, 0)
        outputs = [x.zero_() for x in empty_results(like, *layer.targets)]
    slopes = layer.hidden.new_zeros((total, width) if method == Method.KEEP_SLOPES else 0)
    for chunk in _chunks(layer, kept, mask, rows):
        own: Sequence[Tensor] = ()
        for span in tiles.spans:
            start, earlier = None if whole else tiles.start + span.start, own[2:] or (None, None)
            own = run_kernel(
                tiles.compute(chunk.hidden, span), chunk.targets, start, True, *earlier
            )
        if layer.shard is not None:
            own = merge_shards(layer.shard, chunk.targets, validity[chunk.at], *own[2:])
        for output, part in zip(outputs, own, strict=False):
            output[chunk.at] = part
        outputs = outputs or own
        if method == Method.KEEP_SLOPES:
            slopes[chunk.at] = _slopes(tiles, chunk, own).to(slopes.dtype)
    return *outputs, tiles.memory if method == Method.KEEP_LOGITS else slopes


def _slopes(tiles: _Tiles, chunk: _Chunk, outputs: Sequence[Tensor]) -> Tensor:
    """Each log-prob's gradient to its hidden state, from the tiles that forward has left."""
    slopes, rest = tiles.new_sum(chunk), (*outputs[2:], torch.ones_like(outputs[0]), None)
    for span in tiles.spans:
        of_logits = tiles.differentiate(tiles.view(len(slopes), span), span, chunk, *rest)
        multiply(slopes, of_logits, tiles.weight[span], span.start > 0)
    return slopes


def scaled_slopes(layer: Layer, slopes: Tensor, of_logprobs: Tensor) -> Tensor:
    """Backward for KEEP_SLOPES: the gradient of `hidden`."""
    of_hidden = torch.mul(slopes, of_logprobs.unsqueeze(1), out=torch.empty_like(slopes))
    return of_hidden.masked_fill_(~busy(layer, (of_logprobs, None)).unsqueeze(1), 0)


def backward(
    layer: Layer,
    saved: Sequence[Tensor],
    logits: Tensor | None,
    upstream: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The wanted gradients of hidden, weight and bias. `logits` are those that forward kept."""
    kept, mask, count = _positions(layer, busy(layer, upstream))
    (size, width), total = layer.weight.shape, len(layer.targets.tokens)
    if logits is None:
        tiles = _Tiles(layer, min(count, CHUNK_ROWS), False)
    else:
        made = len(logits) // size
        tiles = _Tiles(layer, made, True, logits)
        # Forward's rows are the unmasked positions, if it dropped any.
        among = kept if made in (total, count) else layer.targets.mask.cumsum(0)[kept] - 1  # type: ignore[union-attr]

    new = layer.hidden.new_empty if count else layer.hidden.new_zeros
    chunks = -(-count // CHUNK_ROWS)
    of_hidden = layer.hidden.new_zeros(total, width) if wanted[0] else None
    of_weight = new(size, width, dtype=_adding(layer.product, chunks)) if wanted[1] else None
    of_bias = new(size, dtype=_adding(layer.product, 2)).zero_() if wanted[2] else None
    for number, chunk in enumerate(_chunks(layer, kept, mask, CHUNK_ROWS)):
        rest = [_part(x, chunk.at) for x in (*saved, *upstream)]
        # What an idle position holds must not reach the weight's gradient, nor the weight its own.
        idle = None if mask is None else ~mask[chunk.at].unsqueeze(1)
        hidden = chunk.hidden if idle is None else chunk.hidden.masked_fill(idle, 0)
        own = None if of_hidden is None else tiles.new_sum(chunk)
        for span in tiles.spans:
            if logits is None:
                of_logits = tiles.differentiate(tiles.compute(hidden, span), span, chunk, *rest)
            elif made == count:  # Out of place, as backward may run again.
                arguments = *chunk.targets, tiles.start + span.start, *rest
                op = _backend.ops.token_logprobs_backward
                of_logits = op(tiles.view(made, span), *arguments).to(layer.product)
            else:
                of_logits = tiles.differentiate(tiles.view(made, span)[among], span, chunk, *rest)
            if own is not None:
                multiply(own, of_logits, tiles.weight[span], span.start > 0)
            if of_weight is not None:
                multiply(of_weight[span], of_logits.T, hidden, number > 0)
            if of_bias is not None:
                of_bias[span] += of_logits.sum(0, dtype=layer.product)
        if of_hidden is not None and own is not None:
            own = own if idle is None else own.masked_fill_(idle, 0)
            of_hidden[chunk.at] = own.to(of_hidden.dtype)
    return [of_hidden, of_weight, of_bias]
