"""PPO's clipped value loss."""

import math

import torch
from torch import Tensor

from rlhf_ext._arguments import Batch, number
from rlhf_ext._backend import serves
from rlhf_ext.ops.losses._declaration import Terms, per_token_loss
from rlhf_ext.ops.losses._reduction import check_reduction
from rlhf_ext.ops.losses._run import run_loss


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

    A tie takes the unclipped term's gradient. It is the critic's loss in the code of Ziegler et al.
    2019.

    Args:
        values: v, `[..., T]`, from the critic being trained.
        old_values: `[..., T]`, from the critic at sampling time.
        returns: R, `[..., T]`.
        clip: at least 0. None leaves the first term alone.
        mask, reduction, normalizer, cu_seqlens: as in `masked_reduce`.

    Returns:
        `(loss, stats)`, with `tokens` and `clip_fraction` as in `ppo_loss`.
    """
    batch = Batch("values", values, cu_seqlens)
    batch.mask(mask)
    reducing = check_reduction(batch, mask, cu_seqlens, reduction, normalizer)
    batch.per_token("old_values", old_values)
    batch.per_token("returns", returns)
    options = (math.inf if clip is None else number("clip", clip, 0),)
    return run_loss(_terms, serves(values), values, (old_values, returns), options, reducing)


@per_token_loss("value_loss", "clip_fraction")
def _terms(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Terms:
    plain = (values - returns).square()
    if clip == math.inf:
        return plain / 2, [torch.zeros_like(plain)]
    move = values.detach() - old_values
    # Subtract first: old + clip would round at the values' magnitude, not at the errors'.
    limited = (old_values - returns + move.clamp(-clip, clip)).square()
    clipped = (move.abs() > clip) & (limited > plain)
    nan_if_old_is = torch.where(move.isnan(), move, 0)
    return torch.where(clipped, limited, plain) / 2 + nan_if_old_is, [clipped]
