"""The sizes of the output layer's chunks and tiles. Its tuning decisions are all here."""

import itertools

from rlhf_ext import _backend
from rlhf_ext.ops.output_layer._call import Call
from rlhf_ext.ops.output_layer._products import widens_inside

# Positions in a chunk. With one chunk, the weight's gradient needs no float32 copy to add up in.
CHUNK_ROWS = 8192
# Bytes of a tile. A CPU keeps its tile near the cache, and a GPU wants few, large launches.
TILE_BYTES = {"cpu": 32 << 20, "cuda": 256 << 20}
# Bytes of each side's logits, where a chunk needs all of its tiles together.
HELD_BYTES = {"cpu": 64 << 20, "cuda": 256 << 20}
# The positions of such a chunk under a sharded vocabulary, whose ranks must agree.
SHARDED_ROWS = 1024
# Tiles are a multiple of this wide, and held chunks of half of it long.
MULTIPLE = 128
# cuBLAS's fast 16-bit kernels need rows of a multiple of 16 bytes. From this many positions on, it
# pays to give the last few ids of an odd vocabulary a tile of their own.
ALIGN_FROM = 128
# With fewer multiply-adds than this, dropping idle positions takes longer than computing them.
DROP_ABOVE = 1 << 23


def drops(call: Call) -> bool:
    """Whether idle positions are left out of the products, rather than zeroed."""
    hidden, weight = call.layer.hidden, call.layer.weight
    # The ranks of a sharded vocabulary must agree, whatever their slices.
    large = call.shard is not None or hidden.numel() * weight.shape[0] > DROP_ABOVE
    return call.may_wait and large


def is_unaligned(call: Call, rows: int) -> bool:
    """Whether the last few ids need a tile of their own."""
    weight = call.layer.weight
    odd = weight.shape[0] % 8 != 0 and any(x.product.itemsize == 2 for x in call.layers())
    return odd and rows >= ALIGN_FROM and not _backend.on_host(weight)


def tile_bytes(call: Call) -> int:
    return TILE_BYTES["cpu" if _backend.on_host(call.layer.weight) else "cuda"]


def spans(call: Call, count: int) -> list[slice]:
    """The ids of each tile, for `count` positions."""
    size, rows = len(call.layer.weight), min(count, CHUNK_ROWS)
    column_bytes = 1
    for _, weight, _, product, logits in call.layers():
        # A tile of the weight that is widened counts as much as one of logits.
        widened = logits != product and not widens_inside(weight)
        column_bytes = max(column_bytes, max(rows, weight.shape[1] * widened) * logits.itemsize)
    columns = max(tile_bytes(call) // column_bytes // MULTIPLE, 1) * MULTIPLE
    cuts = {*range(0, size, columns), size, size - size % 8 * is_unaligned(call, rows)}
    return [slice(*ends) for ends in itertools.pairwise(sorted(cuts))]


def kept_rows(call: Call) -> int:
    """The positions whose logits fit in `keep_bytes`."""
    return call.keep_bytes // (len(call.layer.weight) * call.layer.logits.itemsize)


def held_rows(call: Call, keeping: bool = False) -> int:
    """The positions in a chunk whose tiles are held. Unless `keeping`, it may use `keep_bytes`."""
    if call.shard is not None:
        return SHARDED_ROWS
    weight, layers = call.layer.weight, call.layers()
    budget = HELD_BYTES["cpu" if _backend.on_host(weight) else "cuda"]
    if not keeping:
        # Beyond the weight's own size, more would gain little.
        spare = min(call.keep_bytes, weight.numel() * call.layer.product.itemsize)
        budget = max(budget, spare // len(layers))
    rows = budget // (len(weight) * max(layer.logits.itemsize for layer in layers))
    # A multiple of 8 rows keeps any tile aligned.
    multiple = max(MULTIPLE // 2, 8) if rows >= MULTIPLE else 8
    return min(max(rows - rows % multiple, 8), CHUNK_ROWS)
