"""Log-probs, entropy and exact KL from logits.

Forward reads the logits once. Backward reads them once, and writes their gradient once.
"""

import math
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import FLAG, INDEX, Batch, number, positive, result_dtype
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._autograd import apply, plain_gradients, save
from rlhf_ext.ops._kl import check_not_swapped
from rlhf_ext.ops._plain_softmax import kl_per_position, plain_token_logprobs
from rlhf_ext.ops._reduction import check_reduction, run_loss, unchanged_terms

SAVED_PER_ROW = 4  # The float64s of SavedRow in csrc/math/vocabulary.h.


def token_logprobs(
    logits: Tensor, tokens: Tensor, mask: Tensor | None = None, *, temperature: float = 1.0
) -> Tensor:
    """The log-probs of `tokens` under `softmax(logits / temperature)`, with no copy of the logits.

    It reads them once, by the online softmax of Milakov and Gimelshein 2018.

    Args:
        logits: `[..., V]`. A slice such as `logits[:, :-1]` is read in place. A logit of -inf has
            probability 0 and gradient 0.
        tokens: `[...]`, int32 or int64, already aligned with the logits: nothing is shifted.
        mask: `[...]`. A masked position's logits are not read, its token may be anything, and its
            result and gradient are 0.
        temperature: above 0.
    """
    temperature = check_token_logprobs(logits, tokens, mask, temperature)
    if serves(logits):
        return run_on_logits("token_logprobs", logits, tokens, mask, temperature)[0]
    return plain_token_logprobs(logits, tokens, mask, temperature, False)[0]


def token_logprobs_and_entropy(
    logits: Tensor, tokens: Tensor, mask: Tensor | None = None, *, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """`token_logprobs`, and from the same read each position's entropy. Both have gradients."""
    temperature = check_token_logprobs(logits, tokens, mask, temperature)
    if serves(logits):
        return run_on_logits("token_logprobs", logits, tokens, mask, temperature)
    return plain_token_logprobs(logits, tokens, mask, temperature, True)


def exact_kl(
    logits: Tensor,
    ref_logits: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """The exact KL(softmax(logits) || softmax(ref_logits)) at each position, then reduced.

    Args:
        logits: `[..., V]`, the policy's. Only these get a gradient.
        ref_logits: `[..., V]`, the reference model's.
        mask: `[...]`. A masked position's logits are not read.
        temperature: above 0. It divides both sets of logits.
        reduction, normalizer: as in `masked_reduce`; the last axis of `[...]` is the sequence.
    """
    batch = check_positions("logits", logits, mask)
    batch.per_token("ref_logits", ref_logits)
    check_not_swapped("logits", logits, ref_logits)
    row_mask = mask if mask is None or mask.dim() else mask[None]
    reducing = check_reduction(batch, row_mask, None, reduction, normalizer)
    temperature = check_temperature(temperature)
    if compiled := serves(logits):
        (kl,) = run_on_logits("exact_kl", logits, ref_logits, mask, temperature)
    else:
        kl = kl_per_position(logits, ref_logits, mask, temperature)
    if reduction == "none":
        return kl
    return run_loss(unchanged_terms, compiled, kl if kl.dim() else kl[None], (), (), reducing)


def check_temperature(value: float) -> float:
    # Its reciprocal must be a normal float32.
    return number("temperature", positive("temperature", value), 1e-30, 1e30)


def check_positions(name: str, first: Tensor, mask: Tensor | None) -> Batch:
    """Checks logits or hidden states, and their mask. The batch's "rows" are the positions."""
    batch = Batch(name, first)
    if batch.shape[-1] == 0:
        raise ArgumentValueError(
            f"{name} must not have an empty last axis, got {list(batch.shape)}"
        )
    if mask is not None:
        batch.per_row("mask", mask, FLAG, "position")
    return batch


def check_token_logprobs(
    logits: Tensor, tokens: Tensor, mask: Tensor | None, temperature: float
) -> float:
    """Checks the arguments, and returns the temperature."""
    check_positions("logits", logits, mask).per_row("tokens", tokens, INDEX, "position")
    return check_temperature(temperature)


def run_on_logits(
    name: str, logits: Tensor, other: Tensor, mask: Tensor | None, temperature: float
) -> Any:
    """Runs the compiled op `name`, through autograd if a gradient is wanted."""
    try:
        if logits.requires_grad and torch.is_grad_enabled():
            return apply(_Differentiable, logits, (name, other, mask, temperature))
        return getattr(_backend.ops, name)(logits, other, mask, temperature)[:-1]
    except ValueError as error:  # Only the kernel sees a token outside the vocabulary.
        raise ArgumentValueError(*error.args) from None


class _Differentiable(torch.autograd.Function):
    """`token_logprobs` or `exact_kl` with its hand-written backward."""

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

        def plain(x: Tensor) -> tuple[Tensor, ...]:
            if ctx.name == "exact_kl":
                return (kl_per_position(x, *rest),)
            return plain_token_logprobs(x, *rest, True)

        return plain_gradients(plain, [logits], upstream)[0], None


def fake_results(like: Tensor, dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
    """A fake kernel's outputs: `count` per-position results, then the tensor saved for backward."""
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
