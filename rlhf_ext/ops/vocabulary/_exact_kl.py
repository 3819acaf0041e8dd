"""The exact KL between two sets of logits, in one read of each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import result_dtype
from rlhf_ext._backend import serves
from rlhf_ext.ops.losses import check_not_swapped, check_reduction, run_loss, unchanged_terms
from rlhf_ext.ops.vocabulary._formula import Gradients, Partial, over_logits
from rlhf_ext.ops.vocabulary._plain import kl_per_position
from rlhf_ext.ops.vocabulary._targets import check_positions, check_softmax

_SAVED_PER_ROW = 8  # The float64s of ExactKl::Saved in csrc/math/exact_kl.h.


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
    formula = ExactKl(ref_logits, mask, *check_softmax(temperature, scale, softcap))
    (kl,) = over_logits(formula, logits, None, compiled := serves(logits))
    if reduction == "none":
        return kl
    return run_loss(unchanged_terms, compiled, kl if kl.dim() else kl[None], (), (), reducing)


class ExactKl(NamedTuple):
    """The formula of the KL at each position, over the ids that `ref_logits` covers."""

    ref_logits: Tensor
    mask: Tensor | None
    scale: float
    tanh_scale: float

    def forward(
        self, logits: Tensor, start: int | None = None, earlier: Partial | None = None
    ) -> Partial:
        kl, sums = _backend.ops.exact_kl(
            logits, *self, None if earlier is None else earlier.state[0]
        )
        return Partial((kl,), (sums,))

    def backward(
        self, logits: Tensor, start: int | None, state: Sequence[Tensor], grads: Gradients
    ) -> Tensor:
        return _backend.ops.exact_kl_backward(logits, *self, *state, *grads)

    def plain(self, logits: Tensor, shard: object) -> tuple[Tensor, ...]:
        return (kl_per_position(logits, *self),)


@_backend.fake("exact_kl")
def _(logits: Tensor, ref_logits: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    positions = logits.shape[:-1]
    saved = logits.new_empty((math.prod(positions), _SAVED_PER_ROW), dtype=torch.float64)
    return logits.new_empty(positions, dtype=result_dtype(logits, ref_logits)), saved


@_backend.fake("exact_kl_backward")
def _(logits: Tensor, *rest: object) -> Tensor:
    return logits.new_empty(logits.shape)
