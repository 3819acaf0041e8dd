"""Rows of tokens, padded or packed, and the scan along them, in plain PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._errors import ArgumentValueError


def widest(like: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The dtype to accumulate in: float64 on the devices that are sure to have it."""
    return torch.float64 if like.device.type in ("cpu", "cuda") else dtype


def nan_unless(ok: Tensor, complaint: Callable[[], str]) -> Tensor:
    """Returns a factor that is 1 where `ok` and NaN elsewhere.

    On CPU, unless compiling, it raises `complaint()` instead, as reading `ok` costs no wait there.
    """
    if _backend.on_host(ok) and _backend.has_values(ok) and not ok.all():
        raise ArgumentValueError(complaint())
    return torch.where(ok, 1.0, math.nan).float()


def coefficient(name: str, value: float | Tensor, like: Tensor) -> Tensor:
    """Converts `value` to a 0-d tensor of the dtype of `like`, and checks it is at least 0."""
    given = value.detach() if isinstance(value, Tensor) else like.new_ones(()) * value
    validity = nan_unless(given >= 0, lambda: f"{name} must be at least 0, got {given.item()}")
    return given.to(like.dtype) * validity


def gathered(own: Tensor, process_group: Any) -> Tensor:
    """An all-gather, as a sum of one row per rank: every back end has that, and it is exact."""
    every = own.new_zeros(process_group.size(), *own.shape)
    every[process_group.rank()] = own
    dist.all_reduce(every, group=process_group)
    return every


def following(x: Tensor, by: int, fill: float) -> Tensor:
    """Shifts `x` left: the result is `x[..., t + by]`, and `fill` past the end."""
    return F.pad(x, (0, by), value=fill)[..., by:]


def scan_with_cuts(offset: Tensor, scale: Tensor, cut: Tensor) -> Tensor:
    """Solves `y[t] = offset[t] + (0 if cut[t] else scale[t] * y[t + 1])` in log2(T) rounds.

    Each round doubles the number of terms that a position has summed. A cut uses `where`, since a
    scale of 0 would let a NaN through.
    """
    reach = 1
    while reach < offset.shape[-1]:
        offset = torch.where(cut, offset, offset + scale * following(offset, reach, 0))
        scale = scale * following(scale, reach, 0)
        cut = cut | following(cut, reach, True)
        reach *= 2
    return offset


class Rows:
    """The layout of a padded or packed batch: which tokens are unmasked, and each one's row."""

    def __init__(self, like: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> None:
        # Copied, since autograd saves it and cannot save a tensor made in inference mode.
        self.keep = (torch.ones_like(like) if mask is None else mask).to(torch.bool, copy=True)
        self.length = like.shape[-1]
        self.positions = torch.arange(self.length, device=like.device)
        # Multiplies every result: NaN if the offsets are bad, on a device.
        self.validity: Tensor | int = 1
        self.offsets = None
        if cu_seqlens is not None:
            ok = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == self.length)
            self.validity = nan_unless(
                ok & (cu_seqlens[1:] >= cu_seqlens[:-1]).all(),
                lambda: (
                    f"cu_seqlens must ascend from 0 to the number of tokens, {self.length}, "
                    f"got {cu_seqlens}"
                ),
            )
            self.offsets = cu_seqlens.long().clamp(0, self.length)
            self.row_of = torch.searchsorted(self.offsets[1:].clone(), self.positions, right=True)

    def select(self, x: Tensor) -> Tensor:
        """Zeroes the masked tokens of `x`."""
        return torch.where(self.keep, x, 0).contiguous()

    def spread(self, per_row: Tensor) -> Tensor:
        """Each token's entry of `per_row`, broadcastable to the tokens."""
        if self.offsets is None:
            return per_row.unsqueeze(-1)
        return F.pad(per_row, (0, 1))[self.row_of]  # Bad offsets leave tokens past the last row.

    def successors(self) -> tuple[Tensor, Tensor]:
        """Each token's next unmasked position (or T), and whether it is its row's last unmasked."""
        later = following(torch.where(self.keep, self.positions, self.length), 1, self.length)
        later = later.flip(-1).cummin(-1).values.flip(-1)
        end = self.length if self.offsets is None else self.spread(self.offsets[1:])
        return later, self.keep & (later >= end)

    def counts(self) -> Tensor:
        """The number of unmasked tokens in each row."""
        if self.offsets is None:
            return self.keep.sum(-1)
        return F.pad(self.keep.flatten().cumsum(0), (1, 0))[self.offsets].diff()

    def sums(self, x: Tensor) -> Tensor:
        """The sum of `x` over each row."""
        if self.offsets is None:
            return x.sum(-1)
        x = x.flatten()
        # index_add would use atomics, and differences of a cumsum would pass a NaN on.
        row_ends = self.positions + 1 >= self.spread(self.offsets[1:])
        suffix_sums = F.pad(scan_with_cuts(x, torch.ones_like(x), row_ends), (0, 1))
        return torch.where(self.offsets.diff() > 0, suffix_sums[self.offsets[:-1]], 0)

    def totals(self, x: Tensor, mean: bool) -> Tensor:
        """Each token's row's sum or mean of `x`, which is 0 where masked. It is broadcastable."""
        sums = self.sums(x.to(widest(x, x.dtype)))
        return self.spread(sums / self.counts().clamp(min=1) if mean else sums).to(x.dtype)
