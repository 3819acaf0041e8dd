"""CISPO's policy loss."""

from torch import Tensor

from rlhf_ext._backend import serves
from rlhf_ext.ops.losses._declaration import Terms, per_token_loss
from rlhf_ext.ops.losses._policy import STATS, check_bounds, check_policy, limited, policy_terms
from rlhf_ext.ops.losses._run import run_loss


def cispo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    max_ratio: float,
    min_ratio: float = 0.0,
    weights: Tensor | None = None,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """CISPO: the policy gradient weighted by a clamped ratio, so that every token keeps a gradient.

        term = -A * sg(clamp(ratio, min_ratio, max_ratio)) * logprobs

    sg stops the gradient. From MiniMax 2025, "MiniMax-M1".

    Args:
        max_ratio, min_ratio: bounds on the ratio itself, not on its distance from 1.
        The others: as in `ppo_loss`.

    Returns:
        `(loss, stats)` as from `ppo_loss`, without `dual_clip_fraction`. `clip_fraction` is the
        share of tokens whose ratio was clamped.
    """
    inputs = (old_logprobs, advantages, weights)
    reducing = check_policy(logprobs, inputs, mask, cu_seqlens, reduction, normalizer)
    bounds = check_bounds(min_ratio, max_ratio)
    return run_loss(_terms, serves(logprobs), logprobs, inputs, bounds, reducing)


@per_token_loss("cispo_loss", *STATS)
def _terms(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    weights: Tensor | None,
    min_ratio: float,
    max_ratio: float,
) -> Terms:
    log_ratio = limited(logprobs.detach() - old_logprobs)
    ratio = log_ratio.exp()
    terms = -advantages * ratio.clamp(min_ratio, max_ratio) * logprobs
    return policy_terms(terms, weights, log_ratio, (ratio < min_ratio) | (ratio > max_ratio))
