"""Helpers that the adapters for verl and OpenRLHF share."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext import gae, masked_kl
from rlhf_ext.integrations._serving import require, require_number, require_wide


@torch.no_grad()
def looped_gae(
    rewards: Tensor, values: Tensor, mask: Tensor | None, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Computes `gae` as the trainers' Python loops do.

    With a 16-bit critic such a loop rounds once, in `gamma * value`, and so does this.
    """
    alike = rewards.dim() == 2 and rewards.shape == values.shape and rewards.shape[1] > 0
    require(alike, "the rewards and the values are not both [rows, tokens]")
    dtype = require_wide(rewards, values)
    discounts: dict[str, Any] = {"gamma": require_number(gamma), "lam": require_number(lam)}
    if values.element_size() > 2 or discounts["gamma"] in (0, 1):
        return gae(rewards, values, mask, **discounts)
    # Values that discount to the rounded ones, and rewards that make up for the difference.
    rounded = (gamma * values).to(dtype) / discounts["gamma"]
    advantages, _ = gae(rewards + (rounded - values), rounded, mask, **discounts)
    returns = advantages + values
    return advantages, returns if mask is None else torch.where(mask.bool(), returns, 0)


def undivided(per_sequence: bool) -> dict[str, Any]:
    """The options that make a loss return the sum of its tokens, or of its rows' means.

    The trainer's own division then follows, which unlike `normalizer` makes NaN of an empty batch.
    """
    if per_sequence:
        return {"reduction": "seq_mean_token_mean", "normalizer": 1.0}
    return {"reduction": "sum"}


def sequences(mask: Tensor) -> Tensor:
    """The number of rows that have an unmasked token."""
    return mask.any(-1).sum()


def row_sums(log_probs: Tensor, old_log_probs: Tensor, mask: Tensor) -> Tensor:
    """Each row's summed log-ratio."""
    return masked_kl(log_probs, old_log_probs, mask, estimator="k1", reduction="none").sum(-1)
