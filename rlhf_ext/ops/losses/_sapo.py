"""SAPO's policy loss."""

import torch
from torch import Tensor

from rlhf_ext._arguments import positive
from rlhf_ext._backend import serves
from rlhf_ext.ops.losses._declaration import Terms, per_token_loss
from rlhf_ext.ops.losses._policy import STATS, check_policy, limited, policy_terms
from rlhf_ext.ops.losses._run import run_loss


def sapo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    tau_positive: float = 1.0,
    tau_negative: float = 1.05,
    weights: Tensor | None = None,
    reduction: str = "seq_mean_token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """SAPO: a smooth gate on the ratio in place of PPO's clip.

        term = -A * 4 / tau * sigmoid(tau * (ratio - 1))

    From Gao et al. 2025, "Soft Adaptive Policy Optimization".

    Args:
        tau_positive: tau where `A > 0`; above 0. A larger one makes the gate narrower.
        tau_negative: tau elsewhere.
        The others: as in `ppo_loss`.

    Returns:
        `(loss, stats)` as from `ppo_loss`, without `dual_clip_fraction`. `clip_fraction` is 0.
    """
    inputs = (old_logprobs, advantages, weights)
    reducing = check_policy(logprobs, inputs, mask, cu_seqlens, reduction, normalizer)
    taus = positive("tau_positive", tau_positive), positive("tau_negative", tau_negative)
    return run_loss(_terms, serves(logprobs), logprobs, inputs, taus, reducing)


@per_token_loss("sapo_loss", *STATS)
def _terms(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    weights: Tensor | None,
    tau_positive: float,
    tau_negative: float,
) -> Terms:
    log_ratio = limited(logprobs - old_logprobs)
    tau = torch.full_like(advantages, tau_negative).masked_fill(advantages > 0, tau_positive)
    # expm1's own derivative is its result plus 1, which would lose a small ratio's.
    x = tau * torch.where(log_ratio < -1, log_ratio.exp() - 1, log_ratio.expm1())
    # The sigmoid's derivative is s * (1 - s), which would cancel where s is near 1.
    gate = torch.where(x > 0, 1 - (-x).sigmoid(), x.sigmoid())
    return policy_terms(-advantages * 4 / tau * gate, weights, log_ratio, torch.zeros_like(tau))
