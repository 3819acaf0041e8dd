"""KL and the PPO losses. The gradient flows to the first argument only."""

import math
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend, _checks
from rlhf_ext._arguments import result_dtype
from rlhf_ext._checks import PPO_STATS, REDUCTIONS, STATS, VALUE_STATS
from rlhf_ext.ops._autograd import run_loss
from rlhf_ext.reference._losses import checked_loss, named


def masked_reduce(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Reduces per-token terms as the losses do: for an entropy bonus, or a loss of your own.

    Args:
        x: `[..., T]`.
        mask: `[..., T]`. Whatever a masked position holds reaches no result and no gradient.
        reduction: "none" (per token), "sum", "token_mean" (the sum over the number of unmasked
            tokens), "seq_mean_token_mean" (the sum of the rows' means over the number of non-empty
            rows) or "seq_mean_token_sum" (the sum over the number of non-empty rows).
        normalizer: a number or 0-d tensor that replaces the denominator; 0 gives 0. Given the
            whole batch's count, the results of its micro-batches add up to the whole batch's.
        cu_seqlens: `[S + 1]` row offsets. Token tensors are then `[N]`, per-row ones `[S]`.
    """
    call = _checks.masked_reduce(x, (mask, cu_seqlens, reduction, normalizer))
    return run_loss(x, call) if _backend.serves(x) else checked_loss(x, call)[0]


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
    """Estimates KL(policy || reference) from the log-probs of sampled tokens.

    Args:
        logprobs: `[..., T]`, under the policy.
        ref_logprobs: `[..., T]`, under the reference model.
        estimator: with `d = logprobs - ref_logprobs`: "k1" is `d`, "k2" is `d**2 / 2`, "k3" is
            `exp(-d) - 1 + d`, and "abs" is `|d|`. As a loss, k1 regularises nothing.
        gradient: keep the value of `estimator`, but take this estimator's gradient.
        clamp: limit each token's value to [-clamp, clamp]. Strictly outside, the gradient is 0
            unless `gradient` is set.
        mask, reduction, normalizer, cu_seqlens: as in `masked_reduce`.
    """
    reducing = (mask, cu_seqlens, reduction, normalizer)
    call = _checks.masked_kl(logprobs, ref_logprobs, estimator, gradient, clamp, reducing)
    return (
        run_loss(logprobs, call) if _backend.serves(logprobs) else checked_loss(logprobs, call)[0]
    )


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

    A tie takes the unclipped term's gradient.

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
    reducing = (mask, cu_seqlens, reduction, normalizer)
    call = _checks.ppo_loss(
        logprobs, old_logprobs, advantages, weights, clip, clip_high, dual_clip, reducing
    )
    loss, stats = (run_loss if _backend.serves(logprobs) else checked_loss)(logprobs, call)
    return loss, named(PPO_STATS, stats)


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
    """PPO's clipped value loss, and its statistics in the same pass.

        term = 0.5 * max((v - R)**2, (clamp(v, old - clip, old + clip) - R)**2)

    A tie takes the unclipped term's gradient.

    Args:
        values: v, `[..., T]`, from the critic being trained.
        old_values: `[..., T]`, from the critic at sampling time.
        returns: R, `[..., T]`.
        clip: at least 0. None leaves the first term alone.
        mask, reduction, normalizer, cu_seqlens: as in `masked_reduce`.

    Returns:
        `(loss, stats)`, with `tokens` and `clip_fraction` as in `ppo_loss`.
    """
    reducing = (mask, cu_seqlens, reduction, normalizer)
    call = _checks.value_loss(values, old_values, returns, clip, reducing)
    loss, stats = (run_loss if _backend.serves(values) else checked_loss)(values, call)
    return loss, named(VALUE_STATS, stats)


def _register_fakes(name: str) -> None:
    @_backend.fake(name + "_training")
    def training(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        *own, _mask, cu_seqlens, index, _normalizer, _number = arguments
        reduction = REDUCTIONS[index]
        dtype = result_dtype(x, *(a for a in own if isinstance(a, Tensor)))
        rows = math.prod(x.shape[:-1]) if cu_seqlens is None else cu_seqlens.shape[0] - 1
        scales = 1 + rows if reduction == "seq_mean_token_mean" else 1
        return (
            x.new_empty(x.shape if reduction == "none" else (), dtype=dtype),
            *([x.new_empty(len(STATS[name]), dtype=dtype)] if name in STATS else []),
            x.new_empty(scales, dtype=torch.float64),
            *([] if name == "masked_reduce" else [x.new_empty(x.shape, dtype=dtype)]),
        )

    @_backend.fake(name)
    def _(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        results = training(*arguments)
        return results[:2] if name in STATS else results[0]


for _name in ("masked_reduce", "masked_kl", *STATS):
    _register_fakes(_name)


@_backend.fake("loss_backward")
def _(x: Tensor, *arguments: object) -> Tensor:
    return x.new_empty(x.shape)
