"""KL and the PPO losses: the masking and reduction around the formulas of _terms."""

import torch
from torch import Tensor

from rlhf_ext import _checks
from rlhf_ext._arguments import result_dtype
from rlhf_ext.reference._rows import Rows, coefficient
from rlhf_ext.reference._terms import TERMS


def masked_reduce(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    return checked_loss(x, _checks.masked_reduce(x, (mask, cu_seqlens, reduction, normalizer)))[0]


def masked_kl(
    logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor | None = None,
    *,
    estimator: str = "k3",
    gradient: str | None = None,
    clamp: float | None = None,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    reducing = (mask, cu_seqlens, reduction, normalizer)
    call = _checks.masked_kl(logprobs, ref_logprobs, estimator, gradient, clamp, reducing)
    return checked_loss(logprobs, call)[0]


def ppo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    weights: Tensor | None = None,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    reducing = (mask, cu_seqlens, reduction, normalizer)
    call = _checks.ppo_loss(
        logprobs, old_logprobs, advantages, weights, clip, clip_high, dual_clip, reducing
    )
    loss, stats = checked_loss(logprobs, call)
    return loss, named(_checks.PPO_STATS, stats)


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    mask: Tensor | None = None,
    *,
    clip: float | None = 0.2,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    reducing = (mask, cu_seqlens, reduction, normalizer)
    loss, stats = checked_loss(
        values, _checks.value_loss(values, old_values, returns, clip, reducing)
    )
    return loss, named(_checks.VALUE_STATS, stats)


def checked_loss(x: Tensor, call: _checks.Loss) -> tuple[Tensor, Tensor]:
    """The loss, and its statistics as one vector."""
    dtype = result_dtype(x, *call.inputs)
    rows = Rows(x, call.mask, call.cu_seqlens)
    reduction = _checks.REDUCTIONS[call.reduction]
    counts = rows.counts()
    tokens = counts.sum()
    denominator = tokens if reduction == "token_mean" else (counts > 0).sum()
    if call.normalizer is not None:
        denominator = coefficient("normalizer", call.normalizer, x.new_empty((), dtype=dtype))

    def constant(other: Tensor) -> Tensor:
        other = other.detach().to(dtype)
        if other.dim() != x.dim() or other.shape != x.shape:
            other = rows.spread(other.reshape(counts.shape))
        return rows.select(other)

    # Inputs are selected before the formula as well as after it: a gradient of 0 times a NaN
    # slope is NaN. For the same reason a denominator of 0 detaches.
    x = rows.select(x.to(dtype) * rows.validity)
    if reduction not in ("none", "sum"):
        x = torch.where(denominator == 0, x.detach(), x)
    inputs = [None if other is None else constant(other) for other in call.inputs]
    terms, stats = TERMS[call.name](x, *inputs, *call.options)
    terms = rows.select(terms)

    means = [rows.select(stat.to(dtype)).sum() / tokens.clamp(min=1) for stat in stats]
    summary = torch.stack([tokens.to(dtype), *means]) * rows.validity
    if reduction == "none":
        return terms * rows.validity, summary
    if reduction == "seq_mean_token_mean":
        terms = terms / rows.spread(counts).clamp(min=1)
    loss = terms.sum()
    if reduction != "sum":
        loss = torch.where(
            denominator == 0, 0, loss / torch.where(denominator == 0, 1, denominator)
        )
    return loss * rows.validity, summary


def named(names: tuple[str, ...], stats: Tensor) -> dict[str, Tensor]:
    return dict(zip(names, stats.unbind(), strict=True))
