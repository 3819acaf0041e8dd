"""The exact KL between two sets of logits, in one read of each."""

import math
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import result_dtype
from rlhf_ext._backend import serves
from rlhf_ext.ops._autograd import apply, plain_gradients, save
from rlhf_ext.ops._kl import check_not_swapped
from rlhf_ext.ops._plain_softmax import kl_per_position
from rlhf_ext.ops._reduction import check_reduction, run_loss, unchanged_terms
from rlhf_ext.ops._targets import check_positions, check_softmax

_SAVED_PER_ROW = 4  # The float64s of ExactKl::Saved in csrc/math/exact_kl.h.


def exact_kl(
    logits: Tensor,
    ref_logits: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """The exact KL(softmax(logits) || softmax(ref_logits)) at each position, then reduced.

    Args:
        logits: `[..., V]`, the policy's. Only these get a gradient.
        ref_logits: `[..., V]`, the reference model's.
        mask: `[...]`. A masked position's logits are not read.
        temperature, scale, softcap: as in `token_logprobs`, for both sets of logits.
        reduction, normalizer: as in `masked_reduce`; the last axis of `[...]` is the sequence.
    """
    batch = check_positions("logits", logits, mask)
    batch.per_token("ref_logits", ref_logits)
    check_not_swapped("logits", logits, ref_logits)
    row_mask = mask if mask is None or mask.dim() else mask[None]
    reducing = check_reduction(batch, row_mask, None, reduction, normalizer)
    rest = (ref_logits, mask, *check_softmax(temperature, scale, softcap))
    if not (compiled := serves(logits)):
        kl = kl_per_position(logits, *rest)
    elif logits.requires_grad and torch.is_grad_enabled():
        kl = apply(_Differentiable, logits, rest)
    else:
        kl = _backend.ops.exact_kl(logits, *rest)[0]
    if reduction == "none":
        return kl
    return run_loss(unchanged_terms, compiled, kl if kl.dim() else kl[None], (), (), reducing)


class _Differentiable(torch.autograd.Function):
    """The KL at each position, with its hand-written backward."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[Any, ...]) -> Tensor:
        kl, saved = _backend.ops.exact_kl(logits, *rest)
        save(ctx, (logits, *rest[:2], saved))
        ctx.softmax = rest[2:]
        return kl

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, None]:
        logits, ref_logits, mask, saved = ctx.saved_tensors
        rest = (ref_logits, mask, *ctx.softmax)
        if not torch.is_grad_enabled():
            return _backend.ops.exact_kl_backward(logits, *rest, saved, upstream), None
        return plain_gradients(lambda x: [kl_per_position(x, *rest)], [logits], [upstream])[0], None


@_backend.fake("exact_kl")
def _(logits: Tensor, ref_logits: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    positions = logits.shape[:-1]
    saved = logits.new_empty((math.prod(positions), _SAVED_PER_ROW), dtype=torch.float64)
    return logits.new_empty(positions, dtype=result_dtype(logits, ref_logits)), saved


@_backend.fake("exact_kl_backward")
def _(logits: Tensor, *rest: object) -> Tensor:
    return logits.new_empty(logits.shape)
