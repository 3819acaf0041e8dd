"""Log-probs and entropy from logits.

Forward reads the logits once. Backward reads them once, and writes their gradient once.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import result_dtype
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops import _shards
from rlhf_ext.ops._autograd import apply, plain_gradients, save
from rlhf_ext.ops._plain_softmax import plain_token_logprobs
from rlhf_ext.ops._shards import Shard, check_shard, check_sharded_ids, is_dtensor, merge_shards
from rlhf_ext.ops._targets import Targets, check_positions, check_softmax, check_targets

_SAVED_PER_ROW = 7  # The float64s of TokenLogprobs::Saved in csrc/math/token_logprobs.h.


def token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    support: Tensor | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    vocab_start: int | None = None,
) -> Tensor:
    """The log-probs of `tokens` under `softmax(logits / temperature)`, with no copy of the logits.

    It reads them once, by the online softmax of Milakov and Gimelshein 2018.

    Args:
        logits: `[..., V]`. A slice such as `logits[:, :-1]` is read in place. A logit of -inf has
            probability 0 and gradient 0. A DTensor may be sharded on its last axis.
        tokens: `[...]`, int32 or int64, already aligned with the logits: nothing is shifted. Or
            `[..., K]` for several ids a position, padded with -1, which gives 0.
        mask: `[...]`. A masked position's logits are not read, its token may be anything, and its
            result and gradient are 0.
        temperature: above 0.
        scale: above 0. It multiplies the logits first, as in Granite and Cohere.
        softcap: above 0. Scaled logits x become `softcap * tanh(x / softcap)`, as in Gemma 2.
        support: `[..., K]` ids, padded with -1: what a top-k or top-p sampler could draw. Log-probs
            are normalised over these and the position's tokens, each counted once.
        process_group: the ranks over which the vocabulary is sharded. `logits` holds this rank's
            columns; ids are global, and all else is the same on every rank.
        vocab_start: the id of this rank's first column. By default its rank times its V.

    Returns:
        The log-probs, shaped like `tokens`.
    """
    softmax, sharding = check_softmax(temperature, scale, softcap), (process_group, vocab_start)
    return _token_logprobs(serves, logits, (tokens, support, mask), softmax, sharding, False)[0]


def token_logprobs_and_entropy(
    logits: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    support: Tensor | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    vocab_start: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`token_logprobs`, and from the same read each position's entropy. Both have gradients.

    The entropy is that of the whole vocabulary, whatever the support.
    """
    softmax, sharding = check_softmax(temperature, scale, softcap), (process_group, vocab_start)
    return _token_logprobs(serves, logits, (tokens, support, mask), softmax, sharding, True)


def _token_logprobs(
    serves: Callable[[Tensor], bool],
    logits: Tensor,
    given: tuple[Any, ...],
    softmax: tuple[float, float],
    sharding: tuple[Any, ...],
    with_entropy: bool,
) -> Any:
    if is_dtensor(logits):
        local = _shards.unsharded("logits", logits, logits.dim() - 1, *sharding)
        logits, sharding = local[0], local[1:]
        given = tuple(map(_shards.replicated, ("tokens", "support", "mask"), given))
    tokens, support, mask = given
    batch = check_positions("logits", logits, mask)
    targets = check_targets(batch, tokens, support, mask, softmax)
    shard = check_shard(sharding[0], sharding[1], batch.shape[-1])
    if not serves(logits):
        return plain_token_logprobs(logits, targets, shard, with_entropy)
    if logits.requires_grad and torch.is_grad_enabled():
        return apply(_Differentiable, logits, (targets, shard, with_entropy))
    return _forward(logits, targets, shard, with_entropy)[:2]


def run_kernel(logits: Tensor, targets: Targets, start: int | None, *rest: object) -> Any:
    """Calls the compiled `token_logprobs`. Without a `start`, it checks the ids where it can."""
    try:
        return _backend.ops.token_logprobs(logits, *targets, start, *rest)
    except ValueError as error:
        raise ArgumentValueError(*error.args) from None


def _forward(logits: Tensor, targets: Targets, shard: Shard | None, with_entropy: bool) -> Any:
    if shard is None:
        return run_kernel(logits, targets, None, with_entropy, None, None)
    validity = check_sharded_ids(targets, logits.dim(), shard, shard.size)
    own = run_kernel(logits, targets, shard.start, with_entropy, None, None)
    return merge_shards(shard, targets, validity, *own[2:])


class _Differentiable(torch.autograd.Function):
    """Log-probs and entropy, with their hand-written backward."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        targets, ctx.shard, ctx.with_entropy = call
        logprobs, entropy, saved, picked = _forward(logits, *call)
        save(ctx, (logits, targets.tokens, targets.support, targets.mask, saved, picked))
        ctx.softmax = targets.scale, targets.steepness
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, None]:
        logits, tokens, support, mask, *saved = ctx.saved_tensors
        targets, shard = (tokens, support, mask, *ctx.softmax), ctx.shard
        upstream = upstream[0], upstream[1] if ctx.with_entropy else None
        if not torch.is_grad_enabled():
            start = None if shard is None else shard.start
            op = _backend.ops.token_logprobs_backward
            return op(logits, *targets, start, *saved, *upstream), None

        def plain(x: Tensor) -> tuple[Tensor, Tensor]:
            return plain_token_logprobs(x, Targets(*targets), shard, upstream[1] is not None)

        return plain_gradients(plain, [logits], upstream)[0], None


@_backend.fake("token_logprobs")
def empty_results(
    like: Tensor, tokens: Tensor, support: Tensor | None, *rest: object
) -> tuple[Tensor, ...]:
    """Unwritten outputs of the compiled `token_logprobs`: its results, `saved` and `picked`."""
    positions, dtype = like.shape[:-1], result_dtype(like)
    ids = tokens.shape[-1] if tokens.dim() == like.dim() else 1
    ids += 0 if support is None else support.shape[-1]
    return (
        like.new_empty(tokens.shape, dtype=dtype),
        like.new_empty(positions, dtype=dtype),
        like.new_empty((math.prod(positions), _SAVED_PER_ROW), dtype=torch.float64),
        like.new_empty((math.prod(positions), ids), dtype=dtype),
    )


@_backend.fake("token_logprobs_backward")
def _(logits: Tensor, *rest: object) -> Tensor:
    return logits.new_empty(logits.shape)


@_backend.fake("token_logprobs_backward_")
def _(*arguments: object) -> None:
    return None
