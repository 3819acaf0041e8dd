"""The per-token reward: a KL penalty, and the score at the end."""

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import FLAG, Batch, option, result_dtype
from rlhf_ext._backend import serves
from rlhf_ext.ops._rows import Rows, coefficient
from rlhf_ext.ops.losses import ESTIMATORS, estimate_kl


def kl_rewards(
    scores: Tensor,
    logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor | None = None,
    *,
    beta: float | Tensor,
    estimator: str = "k1",
    truncated: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The per-token rewards of RL from human feedback (Ziegler et al. 2019).

    Each token gets `-beta * estimator`, and a row's last unmasked token also gets its score.

    Args:
        scores: `[...]`, one per row.
        logprobs: `[..., T]`, of the sampled tokens under the policy.
        ref_logprobs: `[..., T]`, under the reference model.
        mask: `[..., T]`. A masked token's reward is 0.
        beta: a number or a 0-d tensor, at least 0.
        estimator: as in `masked_kl`.
        truncated: `[...]`, rows that get no score whatever `scores` holds. `gae` bootstraps them,
            and the future must not count twice.
        cu_seqlens: `[S + 1]` row offsets. Token tensors are then `[N]` or `[1, N]`, and
            per-row ones `[S]`.

    Returns:
        `(rewards, kl)`: the rewards, and each row's sum of the estimator. Neither has a gradient.
    """
    batch = Batch("logprobs", logprobs, cu_seqlens)
    batch.per_row("scores", scores)
    batch.per_token("ref_logprobs", ref_logprobs)
    batch.mask(mask)
    if truncated is not None:
        batch.per_row("truncated", truncated, FLAG)
    index, beta = option("estimator", estimator, ESTIMATORS), batch.coefficient("beta", beta)
    arguments = (scores, logprobs, ref_logprobs, mask, cu_seqlens, truncated, index)
    if serves(logprobs, False):
        return _backend.ops.kl_rewards(*arguments, *_backend.coefficient(beta, logprobs))
    return _plain_kl_rewards(*arguments, beta)


@torch.no_grad()
def _plain_kl_rewards(
    scores: Tensor,
    logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    truncated: Tensor | None,
    estimator: int,
    beta: float | Tensor,
) -> tuple[Tensor, Tensor]:
    dtype = result_dtype(scores, logprobs, ref_logprobs)
    rows = Rows(logprobs, mask, cu_seqlens)
    kl = rows.select(estimate_kl(estimator, logprobs.to(dtype) - ref_logprobs.to(dtype)))
    scores = scores.to(dtype)
    if truncated is not None:
        scores = torch.where(truncated.bool(), 0, scores)
    bonus = torch.where(rows.successors()[1], rows.spread(scores), 0)
    rewards = rows.select(bonus - coefficient("beta", beta, kl) * kl)
    return rewards * rows.validity, rows.sums(kl) * rows.validity


@_backend.fake("kl_rewards")
def _(
    scores: Tensor, logprobs: Tensor, ref_logprobs: Tensor, *rest: object
) -> tuple[Tensor, Tensor]:
    dtype = result_dtype(scores, logprobs, ref_logprobs)
    return logprobs.new_empty(logprobs.shape, dtype=dtype), scores.new_empty(
        scores.shape, dtype=dtype
    )
