"""What the policy losses share: their tensors' checks, the ratio and the statistics."""

import math

import torch
from torch import Tensor

from rlhf_ext._arguments import Batch, number
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops.losses._declaration import Terms
from rlhf_ext.ops.losses._reduction import Reduction, check_reduction

LOG_RATIO_LIMIT = 20
STATS = ("clip_fraction", "approx_kl", "mean_log_ratio")


def check_policy(
    logprobs: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor | None],
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    reduction: str,
    normalizer: Tensor | float | None,
) -> Reduction:
    """Checks all but a policy loss's own options. `inputs` is old_logprobs, advantages, weights."""
    batch = Batch("logprobs", logprobs, cu_seqlens)
    batch.mask(mask)
    batch.per_token("old_logprobs", inputs[0])
    _check_per_token_or_row(batch, "advantages", inputs[1])
    if inputs[2] is not None:
        _check_per_token_or_row(batch, "weights", inputs[2])
    return check_reduction(batch, mask, cu_seqlens, reduction, normalizer)


def _check_per_token_or_row(batch: Batch, name: str, value: Tensor) -> None:
    shape = batch.beside(name, value).shape
    if len(shape) != len(batch.shape) or shape != batch.shape:
        rows = batch.row_shape
        if shape != (rows if len(shape) == len(rows) else (*rows, 1)):
            raise ArgumentValueError(
                f"{name} must have the shape of logprobs, {list(batch.shape)}, or one entry "
                f"per row, {list(rows)} or {[*rows, 1]}, got {list(shape)}"
            )


def check_clips(clip: float, clip_high: float | None) -> tuple[float, float]:
    """Checks `clip` and `clip_high`, and fills in the latter."""
    clip = number("clip", clip, 0)
    return clip, clip if clip_high is None else number("clip_high", clip_high, 0)


def check_bounds(min_ratio: float, max_ratio: float) -> tuple[float, float]:
    """Checks `min_ratio` and `max_ratio`."""
    low, high = number("min_ratio", min_ratio, 0), number("max_ratio", max_ratio, 0)
    if low > high or low == math.inf:
        raise ArgumentValueError(
            f"min_ratio must be finite and at most max_ratio, {high}, got {low}"
        )
    return low, high


def limited(log_ratio: Tensor) -> Tensor:
    """A log-ratio clamped to the limit, with a gradient up to and at it."""
    clamped = log_ratio.detach().clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    return torch.where(log_ratio.abs() > LOG_RATIO_LIMIT, clamped, log_ratio)


def exp_excess(x: Tensor) -> Tensor:
    """`exp(x) - 1 - x`, by its series where the subtraction would cancel."""
    near = x.abs() < 0.1
    small = torch.where(near, x, 0)
    series = torch.ones_like(x)
    for k in range(10, 2, -1):
        series = 1 + series * small / k
    # Past 1,000 the exponential is infinite, and an infinite x must not make that NaN.
    return torch.where(near, small * small * series / 2, x.expm1() - x.clamp(max=1000))


def policy_terms(terms: Tensor, weights: Tensor | None, log_ratio: Tensor, *flags: Tensor) -> Terms:
    """Weighs the terms. The statistics are the `flags`, and then those of the limited log-ratio."""
    log_ratio = log_ratio.detach()
    stats = [*flags, exp_excess(log_ratio), log_ratio]
    return terms if weights is None else terms * weights, stats
