"""The ops in plain PyTorch, with the same signatures, checks and results.

They run on any device, and are what the compiled ops fall back to where there are no kernels. See
the function of the same name in `rlhf_ext` for what each computes.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _checks
from rlhf_ext._arguments import result_dtype
from rlhf_ext._rows import Rows, reverse_scan, vetted, widest
from rlhf_ext._terms import TERMS, estimate_kl

__all__ = [
    "discounted_returns",
    "gae",
    "kl_rewards",
    "lambda_returns",
    "masked_kl",
    "masked_reduce",
    "ppo_loss",
    "rollout_gae",
    "value_loss",
    "whiten",
]


def gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    lam: float | Tensor = 0.95,
    truncated: Tensor | None = None,
    bootstrap_values: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    options = _checks.gae(
        rewards, values, mask, gamma, lam, truncated, bootstrap_values, cu_seqlens
    )
    return _gae(rewards, values, mask, cu_seqlens, truncated, bootstrap_values, *options)


def lambda_returns(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    lam: float | Tensor = 0.95,
    truncated: Tensor | None = None,
    bootstrap_values: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    options = _checks.gae(
        rewards, values, mask, gamma, lam, truncated, bootstrap_values, cu_seqlens
    )
    return _gae(rewards, values, mask, cu_seqlens, truncated, bootstrap_values, *options)[1]


def discounted_returns(
    rewards: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    gamma = _checks.discounted_returns(rewards, mask, gamma, cu_seqlens)
    no_critic = torch.zeros_like(rewards)
    return _gae(rewards, no_critic, mask, cu_seqlens, None, None, gamma, None, 1.0)[1]


@torch.no_grad()
def _gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    truncated: Tensor | None,
    bootstrap_values: Tensor | None,
    gamma: float,
    lams: Tensor | None,
    lam: float,
) -> tuple[Tensor, Tensor]:
    dtype = result_dtype(rewards, values, bootstrap_values, lams)
    wide = widest(rewards, dtype)
    rewards, values = rewards.to(wide), values.to(wide)
    rows = Rows(rewards, mask, cu_seqlens)
    successor, last = rows.successors()

    after: Tensor | int = 0
    if truncated is not None and bootstrap_values is not None:
        after = rows.spread(torch.where(truncated.bool(), bootstrap_values.to(wide), 0))
    next_values = torch.where(last, after, F.pad(values, (0, 1)).gather(-1, successor))
    delta = _td_errors(rewards, values, next_values, gamma)

    decay = torch.full_like(delta, gamma * lam)
    if lams is not None:
        validity = vetted((lams >= 0) & (lams <= 1), lambda: f"lam must be in [0, 1], got {lams}")
        decay = decay * rows.spread(lams.to(wide))
        delta = delta * rows.spread(validity)
    advantages = reverse_scan(rows.select(delta), torch.where(rows.keep, decay, 1), last)
    return (
        rows.select(advantages).to(dtype) * rows.validity,
        rows.select(advantages + values).to(dtype) * rows.validity,
    )


def _td_errors(rewards: Tensor, values: Tensor, next_values: Tensor, gamma: float) -> Tensor:
    # The change in value first, so that on a device without float64 a large critic cancels exactly.
    return rewards + gamma * (next_values - values) - (1 - gamma) * values


@torch.no_grad()
def rollout_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor | None = None,
    *,
    dim: int,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[Tensor, Tensor]:
    dim, gamma, lam = _checks.rollout_gae(
        rewards, values, next_values, terminated, truncated, dim, gamma, lam
    )
    dtype = result_dtype(rewards, values, next_values)
    wide = widest(rewards, dtype)
    rewards, values, next_values = rewards.to(wide), values.to(wide), next_values.to(wide)
    if next_values.dim() < rewards.dim():
        extended = torch.cat([values, next_values.unsqueeze(dim)], dim)
        next_values = extended.narrow(dim, 1, values.shape[dim])

    delta = _td_errors(rewards, values, torch.where(terminated.bool(), 0, next_values), gamma)
    cut = terminated.bool() if truncated is None else terminated.bool() | truncated.bool()
    delta, cut = delta.movedim(dim, -1), cut.movedim(dim, -1)
    advantages = reverse_scan(delta, torch.full_like(delta, gamma * lam), cut).movedim(-1, dim)
    return advantages.to(dtype).contiguous(), (advantages + values).to(dtype).contiguous()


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
    return _whiten(x, mask, process_group, *options)


@torch.no_grad()
def _whiten(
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


def kl_rewards(
    scores: Tensor,
    logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor | None = None,
    *,
    beta: float | Tensor,
    estimator: str = "k1",
    truncated: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    options = _checks.kl_rewards(
        scores, logprobs, ref_logprobs, mask, beta, estimator, truncated, cu_seqlens
    )
    return _kl_rewards(scores, logprobs, ref_logprobs, mask, cu_seqlens, truncated, *options)


@torch.no_grad()
def _kl_rewards(
    scores: Tensor,
    logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    truncated: Tensor | None,
    estimator: int,
    beta: float | Tensor,
) -> tuple[Tensor, Tensor]:
    dtype = result_dtype(scores, logprobs, ref_logprobs)
    rows = Rows(logprobs, mask, cu_seqlens)
    kl = rows.select(estimate_kl(estimator, logprobs.to(dtype) - ref_logprobs.to(dtype)))
    scores = scores.to(dtype)
    if truncated is not None:
        scores = torch.where(truncated.bool(), 0, scores)
    bonus = torch.where(rows.successors()[1], rows.spread(scores), 0)
    rewards = rows.select(bonus - _coefficient("beta", beta, kl) * kl)
    return rewards * rows.validity, rows.sums(kl) * rows.validity


def _coefficient(name: str, value: float | Tensor, like: Tensor) -> Tensor:
    """`value` as a 0-d tensor of the dtype of `like`."""
    if not isinstance(value, Tensor):
        return like.new_ones(()) * value
    validity = vetted(value >= 0, lambda: f"{name} must be at least 0, got {value.item()}")
    return value.detach().to(like.dtype) * validity


def masked_reduce(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    return _loss(x, _checks.masked_reduce(x, (mask, cu_seqlens, reduction, normalizer)))[0]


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
    return _loss(logprobs, call)[0]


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
    loss, stats = _loss(logprobs, call)
    return loss, _named(_checks.PPO_STATS, stats)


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
    loss, stats = _loss(values, _checks.value_loss(values, old_values, returns, clip, reducing))
    return loss, _named(_checks.VALUE_STATS, stats)


def _loss(x: Tensor, call: _checks.Loss) -> tuple[Tensor, Tensor]:
    """The loss, and its statistics as one vector."""
    dtype = result_dtype(x, *call.inputs)
    rows = Rows(x, call.mask, call.cu_seqlens)
    reduction = _checks.REDUCTIONS[call.reduction]
    counts = rows.counts()
    tokens = counts.sum()
    denominator = tokens if reduction == "token_mean" else (counts > 0).sum()
    if call.normalizer is not None:
        denominator = _coefficient("normalizer", call.normalizer, x.new_empty((), dtype=dtype))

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


def _named(names: tuple[str, ...], stats: Tensor) -> dict[str, Tensor]:
    return dict(zip(names, stats.unbind(), strict=True))
