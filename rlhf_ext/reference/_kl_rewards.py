"""The per-token reward."""

import torch
from torch import Tensor

from rlhf_ext import _checks
from rlhf_ext._arguments import result_dtype
from rlhf_ext.reference._rows import Rows, coefficient
from rlhf_ext.reference._terms import estimate_kl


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
    options = _checks.kl_rewards(
        scores, logprobs, ref_logprobs, mask, beta, estimator, truncated, cu_seqlens
    )
    return checked_kl_rewards(scores, logprobs, ref_logprobs, mask, cu_seqlens, truncated, *options)


@torch.no_grad()
def checked_kl_rewards(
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
