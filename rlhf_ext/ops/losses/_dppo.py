"""DPPO's policy loss."""

import math

import torch
from torch import Tensor

from rlhf_ext._arguments import number, option
from rlhf_ext._backend import serves
from rlhf_ext.ops.losses._declaration import Terms, per_token_loss
from rlhf_ext.ops.losses._policy import STATS, check_clips, check_policy, limited, policy_terms
from rlhf_ext.ops.losses._run import run_loss

# The kernels take an index into this, so the order matters.
DIVERGENCES = ("tv", "kl")
_EPSILON = 1e-8


def dppo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    divergence: str = "tv",
    max_ratio: float | None = None,
    weights: Tensor | None = None,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """DPPO: the policy gradient, without the tokens whose probability has already moved too far.

        term = -A * sg(min(ratio, max_ratio)) * logprobs, or 0 if the token is dropped

    sg stops the gradient. With p and q the token's new and old probability, it is dropped where
    `A > 0`, `p > q` and their distance is above `clip_high`, or where `A <= 0`, `p < q` and it is
    above `clip`. From Qi et al. 2026, "Rethinking the Trust Region in LLM Reinforcement Learning".

    Args:
        clip: at least 0.
        clip_high: defaults to `clip`.
        divergence: the distance. "tv" is `|p - q|`, and "kl" is
            `q * log(q / p) + (1 - q) * log((1 - q + 1e-8) / (1 - p + 1e-8))`.
        max_ratio: by default there is none.
        The others: as in `ppo_loss`.

    Returns:
        `(loss, stats)` as from `ppo_loss`, without `dual_clip_fraction`. `clip_fraction` is the
        share of tokens dropped.
    """
    inputs = (old_logprobs, advantages, weights)
    reducing = check_policy(logprobs, inputs, mask, cu_seqlens, reduction, normalizer)
    options = (
        *check_clips(clip, clip_high),
        math.inf if max_ratio is None else number("max_ratio", max_ratio, 0),
        option("divergence", divergence, DIVERGENCES),
    )
    return run_loss(_terms, serves(logprobs), logprobs, inputs, options, reducing)


@per_token_loss("dppo_loss", *STATS)
def _terms(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    weights: Tensor | None,
    clip: float,
    clip_high: float,
    max_ratio: float,
    divergence: int,
) -> Terms:
    log_p, log_q = logprobs.detach(), old_logprobs
    if DIVERGENCES[divergence] == "tv":
        distance = (log_p.exp() - log_q.exp()).abs()
    else:
        odds = (_EPSILON - log_q.expm1()) / (_EPSILON - log_p.expm1())
        distance = log_q.exp() * (log_q - log_p) - log_q.expm1() * odds.log()
    rose = (advantages > 0) & (log_p > log_q) & (distance > clip_high)
    dropped = rose | ((advantages <= 0) & (log_p < log_q) & (distance > clip))
    log_ratio = limited(log_p - log_q)
    terms = -advantages * log_ratio.exp().clamp(max=max_ratio) * logprobs
    return policy_terms(torch.where(dropped, 0, terms), weights, log_ratio, dropped)
