"""What verl and OpenRLHF compute alike."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext import gae
from rlhf_ext.integrations._serving import require, require_number, require_wide


@torch.no_grad()
def looped_gae(
    rewards: Tensor, values: Tensor, mask: Tensor | None, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """`gae`, with the one rounding that a loop makes of a 16-bit critic: `gamma * value`."""
    require(rewards.dim() == 2 and rewards.shape == values.shape and rewards.shape[1] > 0)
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
    """A loss's options for the sum of its tokens, or of its rows' means.

    The hosts' own division then follows, which unlike `normalizer` makes NaN of an empty batch.
    """
    if per_sequence:
        return {"reduction": "seq_mean_token_mean", "normalizer": 1.0}
    return {"reduction": "sum"}


def sequences(mask: Tensor) -> Tensor:
    """How many rows have a token."""
    return mask.any(-1).sum()
