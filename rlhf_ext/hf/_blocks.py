"""Splits attention over a prefix tree into ordinary calls of an attention function.

Attention for a row's chain is what a cached forward pass does: the chain's queries, against the
keys of its whole row. Chains of similar extent make one block, which is one call.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rlhf_ext.hf._tree import Tree

# What one more call of attention costs, in pairs of a query and a key.
_CALL_ON_CPU, _CALL_ON_DEVICE = 2**12, 2**20
# What copying a key and its value costs, likewise.
_COPY = 16
# The most queries under one mask, so that no mask has the size of a long row's square.
MOST_QUERIES = 1024
# A prefix this long is not copied for each of its rows, if they can be folded.
_LONG_PREFIX = 512
# This many copied keys may exist at once, or as many as the tree has nodes.
_COPIED_KEYS = 4096


@dataclasses.dataclass
class Block:
    """One call of attention: for each of `rows`, the queries `start:end` and the keys `:end`.

    The rows of a folded block share their first `start` tokens. They make one row of the call: that
    prefix, and then each one's other tokens. A mask keeps them apart.
    """

    rows: list[int]
    start: int
    end: int
    is_folded: bool = False

    def cost(self, rows: int, start: int) -> int:
        return rows * (self.end - start + _COPY) * self.end

    @property
    def query_shape(self) -> tuple[int, int]:
        rows, length = len(self.rows), self.end - self.start
        return (1, rows * length) if self.is_folded else (rows, length)

    @property
    def key_shape(self) -> tuple[int, int]:
        rows, length = self.query_shape
        return rows, self.start + length

    def queries(self, tree: Tree) -> Tensor:
        return tree.nodes[self.rows, self.start : self.end].flatten()

    def keys(self, tree: Tree) -> Tensor:
        if self.is_folded:
            return torch.cat([tree.nodes[self.rows[0], : self.start], self.queries(tree)])
        return tree.nodes[self.rows, : self.end].flatten()

    def folded_mask(self, mask: Tensor) -> Tensor:
        """The mask of a folded block, from the boolean `[1, 1, queries, keys]` of one row."""
        prefix, own = mask[0, 0, :, : self.start], mask[0, 0, :, self.start :]
        same_row = torch.eye(count := len(self.rows), dtype=torch.bool, device=mask.device)
        apart = (same_row[:, None, :, None] & own[None, :, None]).flatten(2).flatten(0, 1)
        return torch.cat([prefix.repeat(count, 1), apart], 1)[None, None]


def blocks_of(tree: Tree, on_cpu: bool) -> list[Block]:
    """Groups the chains, longest row first, wherever padding them costs less than another call."""
    blocks: list[Block] = []
    extents = zip(tree.ends.tolist(), tree.starts.tolist(), strict=True)
    for (end, start), row in sorted(((e, row) for row, e in enumerate(extents)), reverse=True):
        if start == end:
            continue
        if end > 2 * start:
            start = 0  # Without a mask the kernel skips half, which pays for the prefix's queries.
        best = Block([], start, end)
        least = 1.25 * best.cost(1, start) + (_CALL_ON_CPU if on_cpu else _CALL_ON_DEVICE)
        # A block from 0 keeps its copies for backward, so a row that mostly shares stays out of it.
        for block in (block for block in blocks if bool(block.start) == bool(start)):
            count = len(block.rows)
            added = block.cost(count + 1, min(start, block.start)) - block.cost(count, block.start)
            if added < least:
                best, least = block, added
        if not best.rows:
            blocks.append(best)
        best.rows.append(row)
        best.start = min(start, best.start)
    return blocks


def groups_of(
    tree: Tree, blocks: list[Block], needs_mask: Callable[[int], bool], can_fold: bool
) -> list[list[Block]]:
    """Cuts up the blocks that are too large, and groups those whose keys are copied at once.

    The first group has the blocks that start at 0. `needs_mask` says whether a whole row of some
    length needs one.
    """
    most, room = max(tree.size, _COPIED_KEYS), 0
    groups: list[list[Block]] = [[]]
    for block in blocks:
        is_whole = not block.start and (block.end <= MOST_QUERIES or not needs_mask(block.end))
        for piece in [block] if is_whole else _by_queries(tree, block):
            if not piece.start:
                groups[0].append(piece)
                continue
            for part in _by_rows(tree, piece, most, can_fold):
                if (size := part.key_shape[0] * part.key_shape[1]) > room:
                    groups.append([])
                    room = most
                groups[-1].append(part)
                room -= size
    return groups


def _by_queries(tree: Tree, block: Block) -> Iterator[Block]:
    ends = tree.ends[block.rows].tolist()
    for start in range(block.start, block.end, MOST_QUERIES):
        rows = [row for row, end in zip(block.rows, ends, strict=True) if end > start]
        yield Block(rows, start, min(start + MOST_QUERIES, block.end), block.is_folded)


def _by_rows(tree: Tree, block: Block, most_keys: int, can_fold: bool) -> Iterator[Block]:
    # Folded rows also meet each other's keys, so those must be few beside the prefix's.
    per_fold = min(MOST_QUERIES, block.start // 2) // (block.end - block.start)
    plain = block.rows
    if can_fold and per_fold > 1 and block.start >= _LONG_PREFIX:
        by_prefix, plain = collections.defaultdict(list), []
        for row in block.rows:
            by_prefix[int(tree.nodes[row, block.start - 1])].append(row)
        for rows in (some for alike in by_prefix.values() for some in _chunks(alike, per_fold)):
            if len(rows) > 1:
                yield dataclasses.replace(block, rows=rows, is_folded=True)
            else:
                plain += rows
    for rows in _chunks(plain, most_keys // block.end):
        yield dataclasses.replace(block, rows=rows)


def _chunks(rows: list[int], size: int) -> Iterator[list[int]]:
    return (rows[at : at + size] for at in range(0, len(rows), size))


def own_queries(tree: Tree, blocks: list[Block]) -> Tensor:
    """Where each node is among all the blocks' queries, in the row whose chain it is in."""
    owned = []
    for block in blocks:
        at = torch.arange(block.start, block.end)
        owned.append((at >= tree.starts[block.rows, None]) & (at < tree.ends[block.rows, None]))
    places = torch.cat([x.flatten() for x in owned]).nonzero()[:, 0]
    nodes = torch.cat([block.queries(tree) for block in blocks])[places]
    return torch.empty_like(places).index_put_((nodes,), places)
