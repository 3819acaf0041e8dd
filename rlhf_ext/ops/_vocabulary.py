"""Log-probs, entropy and exact KL from logits: one read forward, one read and one write back."""

import math
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend, _checks
from rlhf_ext._arguments import result_dtype
from rlhf_ext.ops._autograd import apply, run_loss, save, twin_gradients
from rlhf_ext.reference._losses import checked_loss
from rlhf_ext.reference._vocabulary import checked_token_logprobs, kl_per_position

SAVED_PER_ROW = 4  # The float64s of SavedRow in csrc/math/vocabulary.h.


def token_logprobs(
    logits: Tensor, tokens: Tensor, mask: Tensor | None = None, *, temperature: float = 1.0
) -> Tensor:
    """`log_softmax(logits / temperature)` at `tokens`, with no copy of the logits.

    Args:
        logits: `[..., V]`. A slice such as `logits[:, :-1]` is read in place. A logit of -inf has
            probability 0 and gradient 0.
        tokens: `[...]`, int32 or int64, already aligned with the logits: nothing is shifted.
        mask: `[...]`. A masked position's logits are not read, its token may be anything, and its
            result and gradient are 0.
        temperature: above 0.
    """
    return _token_logprobs(logits, tokens, mask, temperature, False)[0]


def token_logprobs_and_entropy(
    logits: Tensor, tokens: Tensor, mask: Tensor | None = None, *, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """`token_logprobs`, and from the same read each position's entropy. Both have gradients."""
    return _token_logprobs(logits, tokens, mask, temperature, True)


def exact_kl(
    logits: Tensor,
    ref_logits: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """KL(softmax(logits) || softmax(ref_logits)) at each position, reduced.

    Args:
        logits: `[..., V]`, the policy's. Only these get a gradient.
        ref_logits: `[..., V]`, the reference model's.
        mask: `[...]`. A masked position's logits are not read.
        temperature: above 0. It divides both sets of logits.
        reduction, normalizer: as in `masked_reduce`; the last axis of `[...]` is the sequence.
    """
    temperature, reducing = _checks.exact_kl(
        logits, ref_logits, mask, temperature, reduction, normalizer
    )
    if _backend.serves(logits):
        (kl,) = run_on_logits("exact_kl", logits, ref_logits, mask, temperature)
        return kl if reduction == "none" else run_loss(kl if kl.dim() else kl[None], reducing)
    kl = kl_per_position(logits, ref_logits, mask, temperature)
    return kl if reduction == "none" else checked_loss(torch.atleast_1d(kl), reducing)[0]


def _token_logprobs(
    logits: Tensor, tokens: Tensor, mask: Tensor | None, temperature: float, entropy: bool
) -> tuple[Tensor, Tensor]:
    temperature = _checks.token_logprobs(logits, tokens, mask, temperature)
    if _backend.serves(logits):
        return run_on_logits("token_logprobs", logits, tokens, mask, temperature)
    return checked_token_logprobs(logits, tokens, mask, temperature, entropy)


def run_on_logits(
    name: str, logits: Tensor, other: Tensor, mask: Tensor | None, temperature: float
) -> Any:
    if logits.requires_grad and torch.is_grad_enabled():
        return apply(_Differentiable, logits, (name, other, mask, temperature))
    return getattr(_backend.ops, name)(logits, other, mask, temperature)[:-1]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[str, Tensor, Tensor | None, float]) -> Any:
        ctx.name, other, mask, ctx.temperature = rest
        *results, saved = getattr(_backend.ops, ctx.name)(logits, other, mask, ctx.temperature)
        save(ctx, (logits, other, mask, saved))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, None]:
        logits, other, mask, saved = ctx.saved_tensors
        rest = (other, mask, ctx.temperature)
        if not torch.is_grad_enabled():
            op = getattr(_backend.ops, ctx.name + "_backward")
            return op(logits, *rest, saved, *upstream), None

        def twin(x: Tensor) -> tuple[Tensor, ...]:
            if ctx.name == "exact_kl":
                return (kl_per_position(x, *rest),)
            return checked_token_logprobs(x, *rest, True)

        return twin_gradients(twin, [logits], upstream)[0], None


def fake_results(like: Tensor, dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
    """`count` results for the positions of `like`, then what is saved for backward."""
    positions = like.shape[:-1]
    saved = like.new_empty((math.prod(positions), SAVED_PER_ROW), dtype=torch.float64)
    return *(like.new_empty(positions, dtype=dtype) for _ in range(count)), saved


@_backend.fake("token_logprobs")
def _(logits: Tensor, *rest: object) -> tuple[Tensor, ...]:
    return fake_results(logits, result_dtype(logits), 2)


@_backend.fake("exact_kl")
def _(logits: Tensor, ref_logits: Tensor, *rest: object) -> tuple[Tensor, ...]:
    return fake_results(logits, result_dtype(logits, ref_logits), 1)


@_backend.fake("token_logprobs_backward")
@_backend.fake("exact_kl_backward")
def _(logits: Tensor, *rest: object) -> Tensor:
    return logits.new_empty(logits.shape)


@_backend.fake("token_logprobs_backward_")
def _(*arguments: object) -> None:
    return None
