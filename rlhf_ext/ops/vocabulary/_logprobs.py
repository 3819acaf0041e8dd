"""Log-probs and entropy from logits.

Forward reads the logits once. Backward reads them once, and writes their gradient once.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import result_dtype
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._rows import gathered
from rlhf_ext.ops.vocabulary import _shards
from rlhf_ext.ops.vocabulary._formula import (
    Differentiable,
    Gradients,
    Partial,
    over_logits,
    saved_call,
)
from rlhf_ext.ops.vocabulary._plain import plain_token_logprobs
from rlhf_ext.ops.vocabulary._shards import Shard, check_shard, check_sharded_ids, is_dtensor
from rlhf_ext.ops.vocabulary._targets import (
    PADDING,
    Targets,
    check_positions,
    check_softmax,
    check_targets,
    named_ids,
)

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
    return _run(logits, (tokens, support, mask), softmax, sharding, False)[0]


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
    return _run(logits, (tokens, support, mask), softmax, sharding, True)


def _run(
    logits: Tensor,
    given: tuple[Any, ...],
    softmax: tuple[float, float],
    sharding: tuple[Any, Any],
    with_entropy: bool,
) -> Any:
    if is_dtensor(logits):
        logits, sharding = _shards.unsharded("logits", logits, logits.dim() - 1, sharding)
        given = tuple(map(_shards.replicated, ("tokens", "support", "mask"), given))
    tokens, support, mask = given
    batch = check_positions("logits", logits, mask)
    formula = LogProbs(tokens, check_targets(batch, tokens, support), mask, *softmax, with_entropy)
    return over_logits(formula, logits, check_shard(*sharding, batch.shape[-1]), serves(logits))


class LogProbs(Targets):
    """The formula of the log-probs and the entropy. `TiledFormula` describes its methods.

    Its state is each position's sums, and the logit of each id that it names.
    """

    __slots__ = ()

    def _arguments(self, logits: Tensor, start: int | None) -> tuple[Any, ...]:
        return logits, self.tokens, self.support, self.mask, self.scale, self.tanh_scale, start

    def _partial(self, logprobs: Tensor, entropy: Tensor, *state: Tensor) -> Partial:
        return Partial((logprobs, entropy) if self.with_entropy else (logprobs,), state)

    def forward(
        self, logits: Tensor, start: int | None = None, earlier: Partial | None = None
    ) -> Partial:
        """Without a `start`, the kernel checks the ids where it can."""
        rest = bool(self.with_entropy), *((None, None) if earlier is None else earlier.state)
        try:
            outputs = _backend.ops.token_logprobs(*self._arguments(logits, start), *rest)
        except ValueError as error:
            raise ArgumentValueError(*error.args) from None
        return self._partial(*outputs)

    def reads_twice(self) -> bool:
        return False

    def finished(self, own: Partial, axes: int, shard: Shard | None, size: int) -> Partial:
        if shard is None and not _backend.on_host(self.tokens):
            return own  # A GPU has found no logit for a bad id, which makes its result NaN.
        validity = check_sharded_ids(self, axes + 1, shard, size)
        if shard is None:
            return own
        sums, picked = own.state
        picked = picked.where(_shards.owns(shard, named_ids(self, axes + 1)).reshape_as(picked), 0)
        dist.all_reduce(picked, group=shard.group)
        every = Partial((), (gathered(sums, shard.group), picked * validity.reshape(-1, 1)))
        return self.forward(picked.new_empty(*validity.shape, 0), 0, every)

    def backward(
        self, logits: Tensor, start: int | None, state: Sequence[Tensor], grads: Gradients
    ) -> Tensor:
        both = grads[0], grads[1] if self.with_entropy else None
        return _backend.ops.token_logprobs_backward(*self._arguments(logits, start), *state, *both)

    def backward_(
        self, logits: Tensor, start: int | None, state: Sequence[Tensor], grads: Gradients
    ) -> Tensor:
        both = grads[0], grads[1] if self.with_entropy else None
        _backend.ops.token_logprobs_backward_(*self._arguments(logits, start), *state, *both)
        return logits

    def plain(self, logits: Tensor, shard: Shard | None) -> tuple[Tensor, ...]:
        return plain_token_logprobs(logits, self, shard)

    def empty(self, like: Tensor) -> Partial:
        return self._partial(*_empty_outputs(like, self.tokens, self.support))

    def _for(self, tokens: Tensor, support: Tensor | None, mask: Tensor | None) -> "LogProbs":
        return LogProbs(tokens, support, mask, self.scale, self.tanh_scale, self.with_entropy)

    def flattened(self, like: Tensor) -> "LogProbs":
        count, support, mask = math.prod(like.shape[:-1]), self.support, self.mask
        return self._for(
            self.tokens.reshape(count, *self.tokens.shape[like.dim() - 1 :]),
            None if support is None else support.reshape(count, support.shape[-1]),
            None if mask is None else mask.reshape(count).bool(),
        )

    def at(self, index: slice | Tensor, mask: Tensor | None) -> "LogProbs":
        support = None if self.support is None else self.support[index]
        return self._for(self.tokens[index], support, mask)

    def active(self, grads: Gradients) -> Tensor:
        flags = [x.bool() for x in grads if x is not None]
        if grads[0] is not None and self.tokens.dim() > 1:
            flags[0] = (flags[0] & (self.tokens != PADDING)).any(-1)
        either = flags[0] if len(flags) == 1 else flags[0] | flags[1]
        return either if self.mask is None else either & self.mask.bool()

    def is_scalar(self, axes: int) -> bool:
        return not self.with_entropy and self.tokens.dim() == axes


def overwriting_logprobs(logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    """`token_logprobs`, with a backward that writes the gradient over the logits where it can."""
    writable = logits.is_contiguous() and logits.data_ptr() % 16 == 0 and not logits.is_leaf
    if not (writable and torch.is_grad_enabled()):
        return token_logprobs(logits, tokens, mask)
    check_targets(check_positions("logits", logits, mask), tokens, None)
    return _Overwriting.apply(logits, (LogProbs(tokens, None, mask, 1.0, 0.0, False), None))[0]


class _Overwriting(Differentiable):
    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True needs inplace_backward=False")
        formula, logits, state = saved_call(ctx)
        formula.backward_(logits, None, state, grads)
        # Whatever else has saved the logits now raises, instead of using their gradient.
        torch.autograd.graph.increment_version(logits)
        return logits.detach(), None


@_backend.fake("token_logprobs")
def _empty_outputs(
    like: Tensor, tokens: Tensor, support: Tensor | None, *rest: object
) -> tuple[Tensor, ...]:
    """Unwritten outputs of the compiled `token_logprobs`: both results, and then the state."""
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
