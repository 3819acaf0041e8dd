"""Importance weights, which correct for a sampler whose log-probs differ from the trainer's."""

import math

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import Batch, option, result_dtype
from rlhf_ext._backend import serves
from rlhf_ext.ops._rows import Rows
from rlhf_ext.ops.losses._declaration import REDUCTIONS, Loss, Terms
from rlhf_ext.ops.losses._policy import check_bounds, exp_excess, limited
from rlhf_ext.ops.losses._run import run_loss

# The kernels take an index into this, so the order matters.
LEVELS = ("token", "sequence", "geometric")


def importance_weights(
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    mask: Tensor | None = None,
    *,
    level: str = "token",
    min_ratio: float = 0.0,
    max_ratio: float = math.inf,
    outside: str = "clamp",
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Truncated or masked importance weights, to pass to a policy loss as `weights`.

    An inference engine's log-probs differ a little from the trainer's, for the same weights. The
    ratio of the two corrects for that (Yao et al. 2025), and bounding it limits the variance.

    Args:
        logprobs: `[..., T]`, the trainer's, before the update.
        sampler_logprobs: `[..., T]`, those that the sampler reported.
        mask: `[..., T]`. A masked token's weight is 0.
        level: the log-ratio is each "token"'s own, or its row's sum ("sequence") or mean
            ("geometric"). It is limited to [-20, 20].
        min_ratio, max_ratio: the bounds on the ratio.
        outside: a ratio beyond them is set to the bound ("clamp"), or to 0 ("drop").
        cu_seqlens: as in `masked_reduce`.

    Returns:
        `(weights, stats)`. `weights` is per token, and has no gradient. `stats` holds 0-d tensors:
        `tokens`, the number unmasked, and over those `outside_fraction`, `kl` (the mean of
        `exp(y) - 1 - y` for each token's own log-ratio y) and `effective_sample_size`
        (`mean(w) ** 2 / mean(w ** 2)`, or 0 if all are 0).
    """
    batch = Batch("logprobs", logprobs, cu_seqlens)
    batch.per_token("sampler_logprobs", sampler_logprobs)
    batch.mask(mask)
    options = (
        option("level", level, LEVELS),
        *check_bounds(min_ratio, max_ratio),
        option("outside", outside, ("clamp", "drop")) == 1,
    )
    unreduced = (mask, cu_seqlens, REDUCTIONS.index("none"), None)
    compiled, inputs = serves(logprobs, False), (sampler_logprobs,)
    weights, stats = run_loss(_WEIGHTS, compiled, logprobs.detach(), inputs, options, unreduced)
    mean, square = stats.pop("mean"), stats.pop("mean_square")
    smallest = torch.finfo(square.dtype).smallest_normal
    return weights, {**stats, "effective_sample_size": mean * mean / square.clamp(min=smallest)}


def _terms(
    rows: Rows,
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    level: int,
    min_ratio: float,
    max_ratio: float,
    drops: bool,
) -> Terms:
    own, name = logprobs - sampler_logprobs, LEVELS[level]
    ratio = limited(own if name == "token" else rows.totals(own, mean=name == "geometric")).exp()
    outside = (ratio < min_ratio) | (ratio > max_ratio)
    weights = ratio.masked_fill(outside, 0) if drops else ratio.clamp(min_ratio, max_ratio)
    return weights, [outside, exp_excess(limited(own)), weights, weights.square()]


# They run as a per-token loss that is never reduced or differentiated.
_STATS = ("tokens", "outside_fraction", "kl", "mean", "mean_square")
_WEIGHTS = Loss("importance_weights", _terms, _STATS, with_rows=True)


@_backend.fake("importance_weights")
def _(logprobs: Tensor, sampler_logprobs: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    weights = logprobs.new_empty(logprobs.shape, dtype=result_dtype(logprobs, sampler_logprobs))
    return weights, weights.new_empty(len(_STATS))
