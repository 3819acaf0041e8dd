"""A formula over each position's softmax, and how one is applied to whole logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rlhf_ext._torch_private import apply
from rlhf_ext.ops._autograd import plain_gradients, save
from rlhf_ext.ops.vocabulary._shards import Shard

# The gradient of each of a formula's results, or None for one that was not used.
Gradients = Sequence[Tensor | None]


class Partial(NamedTuple):
    """A formula's results over some or all of the vocabulary."""

    results: tuple[Tensor, ...]
    state: tuple[Tensor, ...]  # The sums that backward needs, and that a further slice adds to.


class Formula(Protocol):
    """A function of each position's logits, such as a log-prob, with its arguments.

    It is a NamedTuple: first its tensors, which get no gradient, and then its numbers.
    """

    def forward(
        self, logits: Tensor, start: int | None = None, earlier: Partial | None = None
    ) -> Partial:
        """The results over `logits`, which begin at the id `start`, and the slices in `earlier`."""

    def finished(self, own: Partial, axes: int, shard: Shard | None, size: int) -> Partial:
        """The outcome over all ranks, from that over this rank's `size` ids."""

    def reads_twice(self) -> bool:
        """Whether forward takes a second pass, by the formula `after(the first one's outcome)`."""

    def backward(
        self, logits: Tensor, start: int | None, state: Sequence[Tensor], grads: Gradients
    ) -> Tensor:
        """The gradient of `logits`, from the state over the whole vocabulary."""

    def plain(self, logits: Tensor, shard: Shard | None) -> tuple[Tensor, ...]:
        """The results in plain PyTorch."""


def split(formula: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A formula's tensors, and its numbers."""
    count = len([x for x in formula if x is None or isinstance(x, Tensor)])
    return tuple(formula)[:count], tuple(formula)[count:]


def over_logits(formula: Formula, logits: Tensor, shard: Shard | None, compiled: bool) -> Any:
    """Applies `formula` to whole logits, or to this rank's shard of them. Returns its results."""
    if not compiled:
        return formula.plain(logits, shard)
    if logits.requires_grad and torch.is_grad_enabled():
        return apply(Differentiable, logits, (formula, shard))
    return outcome_of(formula, logits, shard).results


def outcome_of(formula: Any, logits: Tensor, shard: Shard | None) -> Partial:
    """The kernels' results and state for whole logits, or for this rank's shard of them."""
    first = _one_pass(formula, logits, shard)
    return _one_pass(formula.after(first), logits, shard) if formula.reads_twice() else first


def _one_pass(formula: Formula, logits: Tensor, shard: Shard | None) -> Partial:
    if shard is None:
        return formula.forward(logits)
    own = formula.forward(logits, shard.start)
    return formula.finished(own, logits.dim() - 1, shard, shard.size)


class Differentiable(torch.autograd.Function):
    """A formula over logits, with its hand-written backward."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: tuple[Any, ...]) -> tuple[Tensor, ...]:
        formula, ctx.shard = call
        results, state = outcome_of(formula, logits, ctx.shard)
        tensors, ctx.numbers = split(formula)
        save(ctx, (logits, *state, *tensors))
        ctx.kind, ctx.states = type(formula), len(state)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        (formula, logits, state), shard = saved_call(ctx), ctx.shard
        if torch.is_grad_enabled():
            return plain_gradients(lambda x: formula.plain(x, shard), [logits], grads)[0], None
        return formula.backward(logits, None if shard is None else shard.start, state, grads), None


def saved_call(ctx: Any) -> tuple[Any, Tensor, list[Tensor]]:
    """The formula, the logits and the state that `Differentiable.forward` saved."""
    logits, *saved = ctx.saved_tensors
    return ctx.kind(*saved[ctx.states :], *ctx.numbers), logits, saved[: ctx.states]
