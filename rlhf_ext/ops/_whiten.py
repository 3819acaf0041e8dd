"""Whitening, within a rank or over all of them."""

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext import _backend, _checks
from rlhf_ext._arguments import result_dtype
from rlhf_ext.reference._whiten import checked_whiten


def whiten(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    dim: int | None = None,
    keep_mean: bool = False,
    correction: float = 1,
    eps: float = 1e-8,
    process_group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """`(x - mean) / sqrt(var + eps)` over the unmasked entries. It has no gradient.

    Args:
        x: any shape.
        mask: like `x`. Masked entries do not count, and their result is 0.
        dim: take the statistics along this axis alone, as for GRPO's groups of responses.
        keep_mean: add the mean back.
        correction: the variance's divisor is `count - correction`. Where that is not positive,
            the variance is 0.
        eps: added to the variance.
        process_group: take the statistics over all its ranks, each of which must make the call.
            None is this rank alone. It does not go with `dim`.
    """
    options = _checks.whiten(x, mask, dim, keep_mean, correction, eps, process_group)
    if not _backend.serves(x):
        return checked_whiten(x, mask, process_group, *options)
    moments = None
    if process_group is not None:
        # A sum of one row per rank is a gather that every back end has, and it rounds nothing.
        moments = x.new_zeros((process_group.size(), 3), dtype=torch.float64)
        moments[process_group.rank()] = _backend.ops.moments(x, mask)
        dist.all_reduce(moments, group=process_group)
    return _backend.ops.whiten(x, mask, moments, *options)


@_backend.fake("whiten")
def _(x: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape, dtype=result_dtype(x))


@_backend.fake("moments")
def _(x: Tensor, mask: Tensor | None) -> Tensor:
    return x.new_empty(3, dtype=torch.float64)
