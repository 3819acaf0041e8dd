"""PPO's clipped policy loss, and GSPO's, which clips a whole row's ratio."""

import math

import torch
from torch import Tensor

from rlhf_ext._arguments import number
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._rows import Rows
from rlhf_ext.ops.losses._declaration import Terms, per_token_loss
from rlhf_ext.ops.losses._policy import STATS, check_clips, check_policy, limited, policy_terms
from rlhf_ext.ops.losses._run import run_loss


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
    """PPO's clipped policy loss, and its statistics in the same pass.

        ratio = exp(clamp(logprobs - old_logprobs, -20, 20))
        term  = max(-A * ratio, -A * clamp(ratio, 1 - clip, 1 + clip_high))

    A tie takes the unclipped term's gradient. From Schulman et al. 2017, "Proximal Policy
    Optimization Algorithms". `dual_clip` is from Ye et al. 2020, and `clip_high` from DAPO (Yu et
    al. 2025).

    Args:
        logprobs: `[..., T]`, under the policy being trained.
        old_logprobs: `[..., T]`, under the policy that sampled.
        advantages: A; per token if shaped like `logprobs`, else per row: `[...]` or `[..., 1]`.
        clip: at least 0.
        clip_high: defaults to `clip`.
        dual_clip: above 1. Where `A < 0`, the term is at most `-A * dual_clip`.
        weights: per token or per row, as `advantages` is. They multiply the clipped terms.
        mask, reduction, normalizer, cu_seqlens: as in `masked_reduce`.

    Returns:
        `(loss, stats)`. `stats` holds detached 0-d tensors: `tokens`, the number unmasked, and
        means over those that ignore `weights`: `clip_fraction`, `dual_clip_fraction`, `approx_kl`
        (`ratio - 1 - log ratio`) and `mean_log_ratio`. Later releases may add keys.
    """
    inputs = (old_logprobs, advantages, weights)
    reducing = check_policy(logprobs, inputs, mask, cu_seqlens, reduction, normalizer)
    clips = check_clips(clip, clip_high)
    dual_clip = math.inf if dual_clip is None else number("dual_clip", dual_clip, -math.inf)
    if dual_clip <= 1:
        raise ArgumentValueError(f"dual_clip must be above 1, got {dual_clip}")
    return run_loss(_ppo_terms, serves(logprobs), logprobs, inputs, (*clips, dual_clip), reducing)


def gspo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    clip: float,
    clip_high: float | None = None,
    weights: Tensor | None = None,
    reduction: str = "seq_mean_token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """GSPO: PPO's clipped loss on one ratio for each row, the geometric mean of its tokens'.

        ratio = exp(clamp(sg(row's mean of logprobs - old_logprobs) + logprobs - sg(logprobs),
                          -20, 20))

    sg stops the gradient. This is GSPO-token in Zheng et al. 2025, "Group Sequence Policy
    Optimization". With one advantage a row, its value and gradient are those of GSPO itself.

    Args:
        clip: at least 0. The paper has 3e-4, and 4e-4 for `clip_high`.
        The others: as in `ppo_loss`.

    Returns:
        `(loss, stats)` as from `ppo_loss`, without `dual_clip_fraction`. `approx_kl` and
        `mean_log_ratio` are of each token's own ratio.
    """
    inputs = (old_logprobs, advantages, weights)
    reducing = check_policy(logprobs, inputs, mask, cu_seqlens, reduction, normalizer)
    clips = check_clips(clip, clip_high)
    return run_loss(_gspo_terms, serves(logprobs), logprobs, inputs, clips, reducing)


def _surrogate(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The larger of the plain and the clipped term, and where that is strictly the clipped one."""
    plain = -advantages * ratio
    bounded = -advantages * ratio.detach().clamp(1 - low, 1 + high)
    clipped = bounded > plain
    return torch.where(clipped, bounded, plain), clipped


@per_token_loss("ppo_loss", "clip_fraction", "dual_clip_fraction", "approx_kl", "mean_log_ratio")
def _ppo_terms(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    weights: Tensor | None,
    clip: float,
    clip_high: float,
    dual_clip: float,
) -> Terms:
    log_ratio = limited(logprobs - old_logprobs)
    terms, clipped = _surrogate(log_ratio.exp(), advantages, clip, clip_high)
    ceiling = -advantages * dual_clip
    capped = (advantages < 0) & (terms > ceiling)
    return policy_terms(torch.where(capped, ceiling, terms), weights, log_ratio, clipped, capped)


@per_token_loss("gspo_loss", *STATS, with_rows=True)
def _gspo_terms(
    rows: Rows,
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    weights: Tensor | None,
    clip: float,
    clip_high: float,
) -> Terms:
    own = logprobs.detach() - old_logprobs
    with_gradient = torch.where(logprobs.isinf(), 0, logprobs - logprobs.detach())
    ratio = limited(rows.totals(own, mean=True) + with_gradient).exp()
    terms, clipped = _surrogate(ratio, advantages, clip, clip_high)
    return policy_terms(terms, weights, limited(own), clipped)
