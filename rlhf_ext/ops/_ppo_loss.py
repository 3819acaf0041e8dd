"""PPO's clipped policy loss."""

import math

import torch
from torch import Tensor

from rlhf_ext._arguments import Batch, number
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._kl import exp_excess
from rlhf_ext.ops._reduction import Terms, check_reduction, per_token_loss, run_loss

_LOG_RATIO_LIMIT = 20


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
        weights: `[..., T]`, multiplies the terms after all clipping.
        mask, reduction, normalizer, cu_seqlens: as in `masked_reduce`.

    Returns:
        `(loss, stats)`. `stats` holds detached 0-d tensors: `tokens`, the number unmasked, and
        means over those that ignore `weights`: `clip_fraction`, `dual_clip_fraction`, `approx_kl`
        (`ratio - 1 - log ratio`) and `mean_log_ratio`. Later releases may add keys.
    """
    batch = Batch("logprobs", logprobs, cu_seqlens)
    batch.mask(mask)
    reducing = check_reduction(batch, mask, cu_seqlens, reduction, normalizer)
    batch.per_token("old_logprobs", old_logprobs)
    shape = batch.beside("advantages", advantages).shape
    if len(shape) != len(batch.shape) or shape != batch.shape:
        rows = batch.row_shape
        if shape != (rows if len(shape) == len(rows) else (*rows, 1)):
            raise ArgumentValueError(
                f"advantages must have the shape of logprobs, {list(batch.shape)}, or one entry "
                f"per row, {list(rows)} or {[*rows, 1]}, got {list(shape)}"
            )
    if weights is not None:
        batch.per_token("weights", weights)
    clip = number("clip", clip, 0)
    clip_high = clip if clip_high is None else number("clip_high", clip_high, 0)
    dual_clip = math.inf if dual_clip is None else number("dual_clip", dual_clip, -math.inf)
    if dual_clip <= 1:
        raise ArgumentValueError(f"dual_clip must be above 1, got {dual_clip}")
    inputs = (old_logprobs, advantages, weights)
    return run_loss(
        _terms, serves(logprobs), logprobs, inputs, (clip, clip_high, dual_clip), reducing
    )


@per_token_loss("ppo_loss", "clip_fraction", "dual_clip_fraction", "approx_kl", "mean_log_ratio")
def _terms(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    weights: Tensor | None,
    clip: float,
    clip_high: float,
    dual_clip: float,
) -> Terms:
    d = logprobs - old_logprobs
    limited_d = d.detach().clamp(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT)
    log_ratio = torch.where(d.abs() > _LOG_RATIO_LIMIT, limited_d, d)
    ratio = log_ratio.exp()
    plain = -advantages * ratio
    limited = -advantages * ratio.detach().clamp(1 - clip, 1 + clip_high)
    clipped = limited > plain
    terms = torch.where(clipped, limited, plain)
    ceiling = -advantages * dual_clip
    capped = (advantages < 0) & (terms > ceiling)
    terms = torch.where(capped, ceiling, terms)
    stats = [clipped, capped, exp_excess(limited_d), limited_d]
    return terms if weights is None else terms * weights, stats
