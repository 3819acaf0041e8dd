"""Splits a convolution or a scan over a prefix tree into ordinary sequences.

In the indices here, the number `tree.size` stands for a token of zeros.
"""

import collections
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf_ext.hf._tree import Tree, branches_of

# A scan works in chunks of about this many tokens, so a shorter sequence costs as much.
_CHUNK = 64


def chains_with_history(tree: Tree, reach: int) -> tuple[Tensor, Tensor]:
    """All chains end to end, each after the `reach` nodes before it; and each node's place."""
    rows = tree.order[(tree.starts < tree.ends)[tree.order]]
    starts, ends = tree.starts[rows, None], tree.ends[rows, None]
    at = torch.arange(-reach, tree.nodes.shape[1])
    nodes = torch.nn.functional.pad(tree.nodes[rows], (reach, 0), value=tree.size)
    wanted = (at >= starts - reach) & (at < ends)
    return nodes[wanted], (at >= starts)[wanted].nonzero()[:, 0]


class _Lane(NamedTuple):
    """The tokens `start:end` of a row, which a scan reads from the final state of `parent`."""

    row: int
    start: int
    end: int
    parent: int | None  # A lane of the level before.


class Level(NamedTuple):
    """The calls of a scan that start from the final states of the level before."""

    shapes: list[tuple[int, int]]  # Each call's lanes and tokens.
    nodes: Tensor  # The tokens of all its calls.
    parents: Tensor  # For each lane of each call, a lane of the level before. At first, empty.


def levels_of(tree: Tree, shortest: float, may_pad: bool) -> tuple[list[Level], Tensor]:
    """The calls of a scan, and each node's place among the tokens of all of them.

    Args:
        shortest: a shared stretch of fewer tokens is repeated for each branch that leaves it.
        may_pad: tokens of zeros leave the state as it is.
    """
    lanes, levels, places = _lanes_by_level(tree, shortest), [], list[int]()
    for own, later in zip(lanes, [*lanes[1:], []], strict=True):
        continued = set() if may_pad else {lane.parent for lane in later}
        calls = collections.defaultdict(list)
        for number, lane in enumerate(own):
            length = lane.end - lane.start
            similar = -(max(length, _CHUNK) - 1).bit_length()
            calls[length if number in continued else similar].append(number)
        nodes = [_padded(tree, [own[n] for n in call]) for call in calls.values()]
        numbers = [number for call in calls.values() for number in call]
        parents = [places[p] for n in numbers if (p := own[n].parent) is not None]
        places = torch.tensor(numbers).argsort().tolist()
        joined = torch.cat([x.flatten() for x in nodes])
        levels.append(Level([(len(x), x.shape[1]) for x in nodes], joined, torch.tensor(parents)))
    joined = torch.cat([level.nodes for level in levels])
    first = torch.zeros(tree.size + 1, dtype=torch.long)
    first.scatter_reduce_(0, joined, torch.arange(len(joined)), "amin", include_self=False)
    return levels, first[:-1]


def _lanes_by_level(tree: Tree, shortest: float) -> list[list[_Lane]]:
    levels = collections.defaultdict[int, list[_Lane]](list)
    # For each branch, the level, the start and the parent of the next lane under it.
    following: list[tuple[int, int, int | None]] = []
    for rows, depth, above in branches_of(tree):
        level, start, parent = (0, 0, None) if above is None else following[above]
        if depth - start >= (shortest if len(rows) > 1 else 1):
            levels[level].append(_Lane(rows[0], start, depth, parent))
            level, start, parent = level + 1, depth, len(levels[level]) - 1
        following.append((level, start, parent))
    return list(levels.values())


def _padded(tree: Tree, lanes: list[_Lane]) -> Tensor:
    rows = [tree.nodes[lane.row, lane.start : lane.end] for lane in lanes]
    return torch.nn.utils.rnn.pad_sequence(rows, True, tree.size)
