"""Whitening, in two passes."""

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext import _checks
from rlhf_ext._arguments import result_dtype
from rlhf_ext.reference._rows import Rows, widest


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
    options = _checks.whiten(x, mask, dim, keep_mean, correction, eps, process_group)
    return checked_whiten(x, mask, process_group, *options)


@torch.no_grad()
def checked_whiten(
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
