"""Our key-value cache: one pool of nodes for all rows, and a decoding step's attention over it.

The model runs with no cache of its own. Its attention calls come to us, as in `hf._attention`, and
the n-th call of a pass keeps its keys and values in the n-th pair of tensors.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from rlhf_ext import ops
from rlhf_ext.hf._attention import TreeMask


class Reach(NamedTuple):
    """How far back a kind of layer sees: a sliding window of `size`, a chunk, or everything."""

    size: int | None = None
    is_chunk: bool = False

    def firsts(self, positions: Tensor) -> Tensor | None:
        """The first position that a query at each of `positions` sees."""
        if self.size is None:
            return None
        return positions - positions % self.size if self.is_chunk else positions - (self.size - 1)


class Pool:
    """The keys and values of `size` tokens, in each layer."""

    def __init__(self, size: int) -> None:
        self._size, self.layers = size, list[tuple[Tensor, Tensor]]()

    def writer(self, nodes: Tensor) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """For one pass: a function that keeps the next layer's `[heads, len(nodes), width]`."""
        numbers = itertools.count()

        def write(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            if (number := next(numbers)) == len(self.layers):
                # Attention's products are in this dtype, also where RoPE has widened the keys.
                dtype = ops.product_dtype(values)
                shapes = ((len(x), self._size, x.shape[2]) for x in (keys, values))
                first, second = (values.new_empty(shape, dtype=dtype) for shape in shapes)
                self.layers.append((first, second))
            for kept, new in zip(self.layers[number], (keys, values), strict=True):
                kept.index_copy_(1, nodes.to(kept.device), new.to(kept.dtype))
            return self.layers[number]

        return write


class Tables(NamedTuple):
    """Where each row's keys and values are in the pool. See `ops.decode_attention`."""

    prefix_nodes: Tensor
    extents: Tensor
    longest_tail: int


class StepAttention:
    """The `MaskMaker` of one decoding step. `reaches` are for the model's masks, in their order."""

    def __init__(self, pool: Pool, tables: Tables, reaches: Sequence[Reach]) -> None:
        _, prefix_lengths, tails, tail_lengths = tables.extents.long().unbind(1)
        self.positions, self._tables = prefix_lengths + tail_lengths - 1, tables
        self._write = pool.writer(tails + tail_lengths - 1)
        self._reaches: Iterator[Reach] = iter(reaches)

    def __call__(self, usual: Callable[..., Any], **options: Any) -> TreeMask:
        return TreeMask(self, [next(self._reaches).firsts(self.positions)])

    def attend(
        self,
        usual: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: TreeMask,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Takes `[rows, heads, 1, width]` thrice, and returns `[rows, 1, heads, width]`."""
        keys, values = self._write(key[:, :, 0].transpose(0, 1), value[:, :, 0].transpose(0, 1))
        queries, (firsts,) = query[:, :, 0].to(keys.dtype), attention_mask.masks
        tables = self._tables
        if keys.device != tables.extents.device:  # The model is split over several devices.
            nodes, extents = (x.to(keys.device) for x in tables[:2])
            tables = Tables(nodes, extents, tables.longest_tail)
            firsts = firsts if firsts is None else firsts.to(keys.device)
        softmax = softmax_options(query, options)
        return ops.decode_attention(queries, keys, values, *tables, firsts=firsts, **softmax)[
            :, None
        ], None


def softmax_options(query: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """The kernel's options for those that transformers gives an attention function."""
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    return {"scale": float(scale), "softcap": options.get("softcap"), "sinks": options.get("s_aux")}
