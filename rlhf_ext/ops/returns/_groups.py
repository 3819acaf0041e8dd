"""Advantages from groups of responses to one prompt, with no critic."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import (
    FLAG,
    INTEGER,
    LARGEST,
    Batch,
    check_group,
    number,
    option,
    result_dtype,
)
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._rows import scan_with_cuts, widest
from rlhf_ext.ops.returns._whiten import moments_of_ranks

# The kernels take an index into this, so the order matters.
SCALES = ("group", "batch", "none")
# Gives each score the sum of a vector over that score's group.
Total = Callable[[Tensor], Tensor]


def group_advantages(
    scores: Tensor,
    groups: Tensor | int,
    mask: Tensor | None = None,
    *,
    baseline: str = "mean",
    scale: str = "group",
    eps: float = 1e-6,
    process_group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Each score's advantage over the others for the same prompt. It has no gradient.

    The defaults are GRPO's (Shao et al. 2024). RLOO (Ahmadian et al. 2024) has
    `baseline="leave_one_out"` and `scale="none"`. A group of one or of equal scores gets exactly 0.

    Args:
        scores: `[S]`, of any real dtype or bool.
        groups: `[S]` integer ids, of any values and in any order. Or an int: the size of
            consecutive groups.
        mask: `[S]`. A masked score counts nowhere, and gets 0.
        baseline: subtract the group's "mean", or that of its other scores ("leave_one_out").
        scale: divide by `eps` plus the unbiased standard deviation of the "group", or of the whole
            "batch"; or by 1 ("none").
        eps: at least 0.
        process_group: the batch is that of all its ranks, each of which must make the call. Groups
            given by id may then span ranks; on CUDA that waits once, for the ranks' sizes.
    """
    _check_tensors(scores, groups, mask)
    option("baseline", baseline, ("mean", "leave_one_out"))
    scaling = option("scale", scale, SCALES)
    eps = number("eps", eps, 0, LARGEST)
    if process_group is not None:
        check_group(process_group)

    dtype, own = result_dtype(scores), None
    if not scores.is_floating_point():
        scores = scores.to(widest(scores, dtype))
    if isinstance(groups, Tensor):
        groups = groups.long()
        if process_group is not None:
            keep = torch.ones_like(groups) if mask is None else mask.bool().long()
            scores = scores.detach().to(widest(scores, dtype)).where(keep.bool(), 0)
            own, (scores, mask, groups) = _of_all_ranks(process_group, scores, keep, groups)
            process_group = None
    if serves(scores, False):
        grouping = (
            (0, *groups.sort(stable=True))
            if isinstance(groups, Tensor)
            else (int(groups), None, None)
        )
        moments = moments_of_ranks(scores, mask, process_group) if scale == "batch" else None
        options = baseline == "leave_one_out", scaling, eps
        advantages = _backend.ops.group_advantages(scores, mask, *grouping, moments, *options)
    else:
        advantages = _plain(scores, groups, mask, baseline, scale, eps, process_group)
    advantages = advantages if own is None else advantages[own]
    return advantages if advantages.dtype == dtype else advantages.to(dtype)


@_backend.fake("group_advantages")
def _(scores: Tensor, *rest: object) -> Tensor:
    return scores.new_empty(scores.shape, dtype=result_dtype(scores))


def _plain(
    scores: Tensor,
    groups: Tensor | int,
    mask: Tensor | None,
    baseline: str,
    scale: str,
    eps: float,
    process_group: Any,
) -> Tensor:
    keep = torch.ones_like(scores, dtype=torch.bool) if mask is None else mask.bool()
    x = scores.detach().to(widest(scores, result_dtype(scores))).where(keep, 0)
    in_group: Total = (
        _by_id(groups) if isinstance(groups, Tensor) else functools.partial(_by_size, int(groups))
    )
    advantages, count = _centred(x, keep, in_group)
    divisor = x.new_ones(())
    if scale == "group":
        divisor = _deviation(advantages, count, in_group) + eps
    elif scale == "batch":
        in_batch = functools.partial(_in_batch, process_group)
        divisor = _deviation(*_centred(x, keep, in_batch), in_batch) + eps
    if baseline == "leave_one_out":
        advantages = advantages * count / (count - 1).clamp(min=1)
    return torch.where(keep & (divisor != 0), advantages / divisor, 0)


def _check_tensors(scores: Tensor, groups: Tensor | int, mask: Tensor | None) -> None:
    batch = Batch("scores", scores, kind=FLAG)
    if len(batch.shape) != 1:
        raise ArgumentValueError(f"scores must have shape [S], got {list(batch.shape)}")
    batch.mask(mask)
    if isinstance(groups, bool) or not isinstance(groups, (int, numbers.Integral)):
        batch.per_token("groups", groups, INTEGER)
    elif groups < 1 or batch.shape[0] % groups != 0:
        raise ArgumentValueError(
            f"groups must be a size that divides the number of scores, {batch.shape[0]}, got "
            f"{groups}; for uneven groups, pass each score's id"
        )


def _centred(x: Tensor, keep: Tensor, total: Total) -> tuple[Tensor, Tensor]:
    """The unmasked scores minus their mean, and their number."""
    count = total(keep.to(x.dtype))
    # The second round takes out what the mean lost to rounding, so equal scores give exactly 0.
    for _ in range(2):
        x = (x - total(x) / count).where(keep, 0)
    return x, count


def _deviation(centred: Tensor, count: Tensor, total: Total) -> Tensor:
    return (total(centred.square()) / (count - 1).clamp(min=1)).sqrt()


def _by_size(size: int, x: Tensor) -> Tensor:
    return x.view(-1, size).sum(1, keepdim=True).expand(-1, size).flatten()


def _by_id(ids: Tensor) -> Total:
    """Sorted by id, a group's sum is a scan that is cut at its end. That needs no atomics."""
    ascending, order = ids.sort(stable=True)
    goes_on = F.pad(ascending[1:] == ascending[:-1], (0, 1))[: len(ids)]
    # Where each score's group starts among the sorted ones.
    places = torch.arange(len(ids), device=ids.device)
    starts = places.masked_fill(goes_on.roll(1), 0).cummax(0).values
    first, factors = torch.empty_like(order).scatter(0, order, starts), goes_on.float()

    def total(x: Tensor) -> Tensor:
        return scan_with_cuts(x.index_select(0, order), factors, ~goes_on).index_select(0, first)

    return total


def _in_batch(process_group: Any, x: Tensor) -> Tensor:
    total = x.sum()
    if process_group is not None:
        dist.all_reduce(total, group=process_group)
    return total


def _of_all_ranks(process_group: Any, *vectors: Tensor) -> tuple[slice, list[Tensor]]:
    """Joins each vector over the ranks, whose sizes may differ. Also says which part is ours."""

    def joined(x: Tensor, before: int, after: int) -> Tensor:
        x = F.pad(x, (before, after))  # A sum with zeros is exact, and every back end has it.
        dist.all_reduce(x, group=process_group)
        return x

    rank, size = process_group.rank(), len(vectors[0])
    own = vectors[0].new_full((1,), size, dtype=torch.long)
    sizes = joined(own, rank, process_group.size() - rank - 1).tolist()
    before, after = sum(sizes[:rank]), sum(sizes[rank + 1 :])
    return slice(before, before + size), [joined(x, before, after) for x in vectors]
