"""Splits a batch into micro-batches, so that the rows that share most go together."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext._arguments import positive_count
from rlhf_ext.hf._batch import Batch, host_by_default, upload
from rlhf_ext.hf._tree import Tree, branches_of, tree_of

_OPEN = 64  # How many of the latest micro-batches are searched for room.


class _Bin(NamedTuple):
    rows: list[int]  # Those that share most are neighbours.
    tokens: int  # At least as many as its tree has nodes.
    longest: int


@host_by_default()
def micro_batches(
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_tokens: int,
    process_group: Any = None,
) -> list[Tensor]:
    """Splits a batch so that each part has at most `max_tokens` tokens, a shared prefix being one.

    Args:
        input_ids: `[B, T]`.
        attention_mask: `[B, T]`, 1 at tokens and 0 at padding, which does not count.
        max_tokens: the most distinct prefixes in a micro-batch. A longer row goes alone.
        process_group: if given, all its ranks must call, and all get as many micro-batches. A rank
            with too few rows for that gets empty ones, which the other calls of `hf` accept.

    Returns:
        The numbers of each micro-batch's rows, on the device of `input_ids`. The smallest is first.
    """
    positive_count("max_tokens", max_tokens)
    parts = _split(Batch(input_ids, attention_mask, None).attended_ids, max_tokens, math.inf)
    if process_group is not None:
        counts: list[Any] = [None] * dist.get_world_size(process_group)
        dist.all_gather_object(counts, len(parts), process_group)
        for _ in range(max(counts) - len(parts)):
            rows = max(parts, key=len, default=[])
            parts.insert(0, rows[: len(rows) // 2])
            del rows[: len(rows) // 2]
    return [upload(torch.tensor(sorted(x), dtype=torch.long), input_ids.device) for x in parts]


@host_by_default()
def batches_of_rows(rows: Sequence[Sequence[int]], max_rows: int | None) -> list[list[int]]:
    """`micro_batches` for lists of ids, with a limit on the rows and none on the tokens."""
    if max_rows is None or max_rows >= len(rows):
        return [list(range(len(rows)))] if rows else []
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1)
    return [sorted(part) for part in _split(ids, math.inf, max_rows)]


def _split(ids: Tensor, max_tokens: float, max_rows: float) -> list[list[int]]:
    """Packs the deepest branches first, and then each branch from the bins of its children."""
    if not len(ids):
        return []
    ids = torch.nn.functional.pad(ids, (0, 1), value=-1)  # There may be no columns.
    tree = tree_of(ids, (ids >= 0).sum(1), True)
    packer, branches = _Packer(tree, max_tokens, max_rows), branches_of(tree)
    below = collections.defaultdict[int | None, list[_Bin]](list)
    for place, (rows, depth, parent) in reversed(list(enumerate(branches))):
        bins = packer.in_order(rows)
        if len(bins) > 1:
            bins = min(packer.first_fit(below[place], depth), bins, key=_cost)
        below[parent] += bins
    return [part.rows for part in sorted(below[None], key=lambda part: part.tokens)]


def _cost(bins: list[_Bin]) -> int:
    return sum(part.tokens for part in bins)


class _Packer:
    """Two ways to put a branch's rows into bins. Either may repeat fewer tokens."""

    def __init__(self, tree: Tree, max_tokens: float, max_rows: float) -> None:
        self._starts, self._ends = tree.starts.tolist(), tree.ends.tolist()
        self._max_tokens, self._max_rows = max_tokens, max_rows

    def _add(self, bins: list[_Bin], places: range, new: _Bin, shared: int) -> None:
        """Joins `new` to the first of these bins that has room, or else appends it."""
        for at in places:
            rows, tokens, longest = bins[at]
            tokens += new.tokens - shared
            if tokens <= self._max_tokens and len(rows) + len(new.rows) <= self._max_rows:
                rows += new.rows
                bins[at] = _Bin(rows, tokens, max(longest, new.longest))
                return
        bins.append(new._replace(rows=list(new.rows)))

    def in_order(self, rows: list[int]) -> list[_Bin]:
        """Fills one bin after the other, in the order of the tree."""
        bins: list[_Bin] = []
        for row in rows:
            alone = _Bin([row], self._ends[row], self._ends[row])
            self._add(bins, range(len(bins))[-1:], alone, self._starts[row])
        return bins

    def first_fit(self, parts: list[_Bin], shared: int) -> list[_Bin]:
        """Joins whole parts. Rows of similar lengths meet, in case the model needs padding."""
        bins: list[_Bin] = []
        for part in sorted(parts, key=lambda part: -part.longest):
            self._add(bins, range(len(bins))[-_OPEN:], part, shared)
        return bins
