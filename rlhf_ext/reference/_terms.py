"""The losses' per-token formulas in plain PyTorch, each giving (terms, statistics).

Branches are `where` on a detached test, so that the gradient at a tie is the documented one and
not whatever `max` or `clamp` would give.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._checks import ESTIMATORS

_Terms = tuple[Tensor, list[Tensor]]
_LOG_RATIO_LIMIT = 20


def _exp_excess(x: Tensor) -> Tensor:
    """`exp(x) - 1 - x`, by its series where the subtraction would cancel."""
    near = x.abs() < 0.1
    small = torch.where(near, x, 0)
    series = torch.ones_like(x)
    for k in range(10, 2, -1):
        series = 1 + series * small / k
    # Past 1,000 the exponential is infinite, and an infinite x must not make that NaN.
    return torch.where(near, small * small * series / 2, x.expm1() - x.clamp(max=1000))


def estimate_kl(estimator: int, d: Tensor) -> Tensor:
    name = ESTIMATORS[estimator]
    if name == "k1":
        return d
    if name == "k2":
        return d * d / 2
    if name == "k3":
        return _exp_excess(-d)
    # The gradient of abs would hide a NaN as 0.
    return d * torch.where(d.isnan(), d, d.sign()).detach()


class _WithGradientOf(torch.autograd.Function):
    # Not value + (guide - guide.detach()), which is NaN where the guide overflows.
    @staticmethod
    def forward(ctx: Any, value: Tensor, guide: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream


def _masked_kl(
    logprobs: Tensor, ref_logprobs: Tensor, estimator: int, gradient: int | None, clamp: float
) -> _Terms:
    d = logprobs - ref_logprobs
    if gradient is None and clamp == math.inf:
        return estimate_kl(estimator, d), []
    value = estimate_kl(estimator, d.detach())
    if gradient is None:
        # Zeroing d, not the result, keeps an overflowed slope from meeting a gradient of 0.
        gradient, d = estimator, torch.where(value.abs() > clamp, 0, d)
    return _WithGradientOf.apply(value.clamp(-clamp, clamp), estimate_kl(gradient, d)), []


def _ppo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    weights: Tensor | None,
    clip: float,
    clip_high: float,
    dual_clip: float,
) -> _Terms:
    d = logprobs - old_logprobs
    limited_d = d.detach().clamp(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT)
    log_ratio = torch.where(d.abs() > _LOG_RATIO_LIMIT, limited_d, d)
    ratio = log_ratio.exp()
    plain = -advantages * ratio
    limited = -advantages * ratio.detach().clamp(1 - clip, 1 + clip_high)
    clipped = limited > plain
    terms = torch.where(clipped, limited, plain)
    ceiling = -advantages * dual_clip
    capped = (advantages < 0) & (terms > ceiling)
    terms = torch.where(capped, ceiling, terms)
    stats = [clipped, capped, _exp_excess(limited_d), limited_d]
    return terms if weights is None else terms * weights, stats


def _value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> _Terms:
    plain = (values - returns).square()
    if clip == math.inf:
        return plain / 2, [torch.zeros_like(plain)]
    move = values.detach() - old_values
    # Differences first: old + clip would round at the values' magnitude, not the errors'.
    limited = (old_values - returns + move.clamp(-clip, clip)).square()
    clipped = (move.abs() > clip) & (limited > plain)
    nan_if_old_is = torch.where(move.isnan(), move, 0)
    return torch.where(clipped, limited, plain) / 2 + nan_if_old_is, [clipped]


def _masked_reduce(x: Tensor) -> _Terms:
    return x, []


TERMS: dict[str, Callable[..., _Terms]] = {
    "masked_kl": _masked_kl,
    "ppo_loss": _ppo_loss,
    "value_loss": _value_loss,
    "masked_reduce": _masked_reduce,
}
