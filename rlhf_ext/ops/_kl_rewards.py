"""The per-token reward: a KL penalty, and the score at the end."""

from torch import Tensor

from rlhf_ext import _backend, _checks
from rlhf_ext._arguments import result_dtype
from rlhf_ext.reference._kl_rewards import checked_kl_rewards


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
    """`-beta * estimator` per token, plus each row's score on its last unmasked token.

    Args:
        scores: `[...]`, one per row.
        logprobs: `[..., T]`, of the sampled tokens under the policy.
        ref_logprobs: `[..., T]`, under the reference model.
        mask: `[..., T]`. A masked token's reward is 0.
        beta: a number or a 0-d tensor, at least 0.
        estimator: as in `masked_kl`.
        truncated: `[...]`, rows that get no score whatever `scores` holds. `gae` bootstraps them,
            and the future must not count twice.
        cu_seqlens: `[S + 1]` row offsets. Token tensors are then `[N]`, per-row ones `[S]`.

    Returns:
        `(rewards, kl)`: the rewards, and each row's sum of the estimator. Neither has a gradient.
    """
    index, beta = _checks.kl_rewards(
        scores, logprobs, ref_logprobs, mask, beta, estimator, truncated, cu_seqlens
    )
    arguments = (scores, logprobs, ref_logprobs, mask, cu_seqlens, truncated, index)
    if _backend.serves(logprobs):
        return _backend.ops.kl_rewards(*arguments, *_backend.coefficient(beta, logprobs))
    return checked_kl_rewards(*arguments, beta)


@_backend.fake("kl_rewards")
def _(
    scores: Tensor, logprobs: Tensor, ref_logprobs: Tensor, *rest: object
) -> tuple[Tensor, Tensor]:
    dtype = result_dtype(scores, logprobs, ref_logprobs)
    return logprobs.new_empty(logprobs.shape, dtype=dtype), scores.new_empty(
        scores.shape, dtype=dtype
    )
