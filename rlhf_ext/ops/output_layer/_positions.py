"""The positions that the output layer computes: all, or only those that are not idle."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlhf_ext.ops.output_layer import _plan
from rlhf_ext.ops.output_layer._call import Call, Index, Layer


class Positions(NamedTuple):
    """`count` of a call's `total` positions."""

    total: int
    count: int  # type: ignore[assignment]
    chosen: Tensor | None  # Their indices, or None for all.
    mask: Tensor | None  # What is left to apply, if the idle ones are among them.

    def between(self, begin: int, end: int) -> tuple[Index, Tensor | None]:
        """Some of them, as an index into all positions, and their mask."""
        at = slice(begin, end) if self.chosen is None else self.chosen[begin:end]
        return at, None if self.mask is None else self.mask[at]


def positions_in(call: Call, keep: Tensor | None, count: int | None = None) -> Positions:
    """Those that the bool `keep` marks. Dropping the rest waits, unless their `count` is given."""
    total = call.layer.positions()
    if keep is None or not _plan.drops(call):
        return Positions(total, total, None, keep)
    if count is None:
        chosen = keep.nonzero().squeeze(1)
    else:
        chosen = keep.argsort(descending=True, stable=True)[:count]
    return Positions(total, len(chosen), None if len(chosen) == total else chosen, None)


def gather(layer: Layer, at: Index) -> Tensor:
    """The hidden states of some positions, as a matrix in the product's dtype."""
    hidden = layer.hidden
    if hidden.dim() <= 2 or hidden.is_contiguous():
        return hidden.reshape(-1, hidden.shape[-1])[at].to(layer.product).contiguous()
    # Flattening `hidden[:, :-1]` would copy all of it.
    flat = torch.arange(at.start, at.stop, device=hidden.device) if isinstance(at, slice) else at
    index = []
    for size in reversed(hidden.shape[:-1]):
        index.append(flat % size)
        flat = flat // size
    return hidden[tuple(reversed(index))].to(layer.product).contiguous()
