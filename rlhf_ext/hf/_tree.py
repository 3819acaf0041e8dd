"""The prefix tree of a batch.

A node is a distinct prefix. With the rows sorted, each row shares its first nodes with the row
before it, and adds a chain of new ones.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor


class Tree(NamedTuple):
    """A batch's nodes, numbered depth first."""

    nodes: Tensor  # `[B, T]`, each token's node. Past a row's end, its last node.
    starts: Tensor  # `[B]`, where the row's own chain starts.
    ends: Tensor  # `[B]`, the row's length.
    order: Tensor  # `[B]`, the rows as they are sorted.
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
    last = (lengths[:, None] - 1).clamp(min=0)
    nodes = (numbers * own).cummax(0).values.gather(1, at.minimum(last))
    back = order.argsort()
    return Tree(nodes[back], starts[back], lengths[back], order, int(own.sum()))


class Branch(NamedTuple):
    """All the rows that begin with some prefix, or a single row."""

    rows: list[int]  # In the tree's order.
    depth: int  # How many tokens they all share.
    parent: int | None  # The place in the list of the branch that this one leaves.


def branches_of(tree: Tree) -> list[Branch]:
    """The branches, each after its parent. The first has all rows, and each row has its own."""
    starts, ends = tree.starts.tolist(), tree.ends.tolist()

    def branch(rows: list[int], parent: int | None) -> Branch:
        return Branch(rows, min((starts[row] for row in rows[1:]), default=ends[rows[0]]), parent)

    branches = [branch(tree.order.tolist(), None)]
    for place, (rows, depth, _) in enumerate(branches):  # The list grows as it is read.
        if forks := [at for at in range(1, len(rows)) if starts[rows[at]] == depth]:
            spans = itertools.pairwise([0, *forks, len(rows)])
            branches.extend(branch(rows[first:last], place) for first, last in spans)
    return branches
