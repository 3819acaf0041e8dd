"""The prefix tree of a batch, and how attention over it is split into ordinary calls.

A node is a distinct prefix. With the rows sorted, each row shares its first nodes with the row
before it, and adds a chain of new ones. Attention for a chain is what a cached forward pass does:
the chain's queries, against the keys of its whole row. Chains of similar extent make one block.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# What one more call of attention costs, in pairs of a query and a key.
_CALL_ON_CPU, _CALL_ON_DEVICE = 2**12, 2**20
# What copying a key and its value costs, likewise.
_COPY = 16
# From this many keys on, a causal kernel skips enough to be about twice as fast as a masked one.
_LONG = 1024


class Tree(NamedTuple):
    """A batch's nodes, numbered depth first. All but `size` have a row for each of the batch's."""

    nodes: Tensor  # `[B, T]`, each token's node. Past a row's end, its last node.
    starts: Tensor  # `[B]`, where the row's own chain starts.
    ends: Tensor  # `[B]`, the row's length.
    size: int


def tree_of(keys: Tensor, lengths: Tensor, share: bool) -> Tree:
    """The tree of the rows `keys[b, :lengths[b]]`. Without `share`, each row has its own nodes."""
    count, at = len(keys), torch.arange(keys.shape[1])
    order, starts = torch.arange(count), torch.zeros_like(lengths)
    if share:
        keys = keys.masked_fill(at >= lengths[:, None], -1)
        order = keys.unique(dim=0, return_inverse=True)[1].argsort(stable=True)
        keys, lengths = keys[order], lengths[order]
        starts[1:] = (keys[1:] == keys[:-1]).cummin(1).values.sum(1).minimum(lengths[1:])
    own = (at >= starts[:, None]) & (at < lengths[:, None])
    numbers = own.flatten().cumsum(0).view_as(own) - 1
    # A shared token's node is that of the nearest row above that has its own there.
    nodes = (numbers * own).cummax(0).values.gather(1, at.minimum(lengths[:, None] - 1))
    back = order.argsort()
    return Tree(nodes[back], starts[back], lengths[back], int(own.sum()))


@dataclass
class Block:
    """One call of attention: for each of `rows`, the queries `start:end` and the keys `:end`."""

    rows: list[int]
    start: int
    end: int

    def cost(self, rows: int, start: int) -> int:
        return rows * (self.end - start + _COPY) * self.end


def blocks_of(tree: Tree, on_cpu: bool, skips_masked: bool) -> list[Block]:
    """Groups the chains, longest row first, wherever padding them costs less than another call.

    `skips_masked` says that attention skips what is masked, wherever the queries start.
    """
    blocks: list[Block] = []
    extents = zip(tree.ends.tolist(), tree.starts.tolist(), strict=True)
    for (end, start), row in sorted(((e, row) for row, e in enumerate(extents)), reverse=True):
        if start == end:
            continue
        if end > max(_LONG, 2 * start) and not skips_masked:
            start = 0  # The prefix's few queries cost less than a mask would.
        best = Block([], start, end)
        least = 1.25 * best.cost(1, start) + (_CALL_ON_CPU if on_cpu else _CALL_ON_DEVICE)
        for block in blocks:
            count = len(block.rows)
            added = block.cost(count + 1, min(start, block.start)) - block.cost(count, block.start)
            if added < least:
                best, least = block, added
        if not best.rows:
            blocks.append(best)
        best.rows.append(row)
        best.start = min(start, best.start)
    return blocks


def gather_indices(tree: Tree, blocks: list[Block]) -> tuple[Tensor, Tensor, Tensor]:
    """The nodes of all blocks' queries, those of their keys, and each node's own query."""
    queries, keys, owned = [], [], []
    for block in blocks:
        nodes, at = tree.nodes[block.rows, : block.end], torch.arange(block.start, block.end)
        own = (at >= tree.starts[block.rows, None]) & (at < tree.ends[block.rows, None])
        queries.append(nodes[:, block.start :].flatten())
        keys.append(nodes.flatten())
        owned.append(own.flatten())
    joined, places = torch.cat(queries), torch.cat(owned).nonzero()[:, 0]
    return joined, torch.cat(keys), torch.empty_like(places).index_put_((joined[places],), places)
