"""Whitening: normalising to mean 0 and variance 1, within a process or over all of them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import LARGEST, Batch, check_group, number, result_dtype, switch
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._rows import Rows, gathered, widest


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
    """Normalises the unmasked entries to `(x - mean) / sqrt(var + eps)`. It has no gradient.

    Ziegler et al. 2019 do this to the advantages, and with `keep_mean` to the rewards.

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
    batch = Batch("x", x)
    batch.mask(mask)
    if process_group is not None:
        if dim is not None:
            raise ArgumentValueError(f"process_group needs dim=None, got dim={dim}")
        check_group(process_group)
    options = (
        None if dim is None else batch.axis(dim),
        switch("keep_mean", keep_mean),
        number("correction", correction, 0, LARGEST),
        number("eps", eps, 0, LARGEST),
    )
    if not serves(x, False):
        return _plain_whiten(x, mask, process_group, *options)
    moments = None if process_group is None else moments_of_ranks(x, mask, process_group)
    return _backend.ops.whiten(x, mask, moments, *options)


def moments_of_ranks(x: Tensor, mask: Tensor | None, process_group: Any) -> Tensor:
    """The count, mean and sum of squared deviations on each rank, or with no group on this one."""
    own = _backend.ops.moments(x, mask)
    return own if process_group is None else gathered(own, process_group)


@torch.no_grad()
def _plain_whiten(
    x: Tensor,
    mask: Tensor | None,
    process_group: "dist.ProcessGroup | None",
    dim: int | None,
    keep_mean: bool,
    correction: float,
    eps: float,
) -> Tensor:
    dtype = result_dtype(x)
    rows = Rows(x, mask, None)

    def total(terms: Tensor) -> Tensor:
        result = rows.select(terms).sum(dim, keepdim=True)
        if process_group is not None:
            dist.all_reduce(result, group=process_group)
        return result

    x = x.to(widest(x, dtype))
    count = total(torch.ones_like(x))
    mean = total(x) / count
    centred = x - mean
    centred = centred - total(centred) / count  # What the mean lost to rounding.
    divisor = count - correction
    variance = torch.where(divisor > 0, total(centred.square()) / divisor, 0)
    whitened = centred * (variance + eps).rsqrt()
    return rows.select(whitened + mean if keep_mean else whitened).to(dtype)


@_backend.fake("whiten")
def _(x: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape, dtype=result_dtype(x))


@_backend.fake("moments")
def _(x: Tensor, mask: Tensor | None) -> Tensor:
    return x.new_empty(3, dtype=torch.float64)
