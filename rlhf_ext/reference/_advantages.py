"""Advantages and returns, by a scan of log2(T) rounds."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _checks
from rlhf_ext._arguments import result_dtype
from rlhf_ext.reference._rows import Rows, reverse_scan, vetted, widest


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
    return checked_gae(rewards, values, mask, cu_seqlens, truncated, bootstrap_values, *options)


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
    return checked_gae(rewards, values, mask, cu_seqlens, truncated, bootstrap_values, *options)[1]


def discounted_returns(
    rewards: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    gamma = _checks.discounted_returns(rewards, mask, gamma, cu_seqlens)
    no_critic = torch.zeros_like(rewards)
    return checked_gae(rewards, no_critic, mask, cu_seqlens, None, None, gamma, None, 1.0)[1]


@torch.no_grad()
def checked_gae(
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
