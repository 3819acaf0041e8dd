"""Runs any of the losses with its hand-written backward, and what other backwards share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._checks import STATS, Loss
from rlhf_ext.reference._losses import checked_loss


def apply(function: type[torch.autograd.Function], *arguments: object) -> Any:
    """`function.apply`, less the microseconds it spends on torch.func, which never gets here."""
    if torch.compiler.is_compiling():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]


def saveable(tensor: Tensor) -> Tensor:
    """Rollouts are often made in inference mode, whose tensors autograd refuses to save."""
    return tensor.clone() if tensor.is_inference() else tensor


def save(ctx: Any, tensors: tuple[Tensor | None, ...]) -> None:
    """Saves `tensors` for a backward that gets None for the outputs that were not used."""
    if not torch.compiler.is_compiling():
        for tensor in tensors:
            if tensor is not None and tensor.is_inference():
                tensors = tuple(None if t is None else saveable(t) for t in tensors)
                break
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def twin_gradients(
    twin: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    upstream: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """For create_graph=True: gradients from the plain twin, which autograd can take further."""
    # On aliases, or autograd would go on past one input to another (tied embeddings), and run
    # their hooks, and then do both again with what this returns.
    aliases = [None if x is None else x.view_as(x) for x in inputs]
    used = [(y, g) for y, g in zip(twin(*aliases), upstream, strict=True) if g is not None]
    if not used:
        return [None] * len(inputs)
    outputs, factors = zip(*used, strict=True)
    wanted = [x for x in aliases if x is not None and x.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, factors, create_graph=True))
    return [next(found) if x is not None and x.requires_grad else None for x in aliases]


def run_loss(x: Tensor, call: Loss) -> Any:
    """The loss, differentiable in `x` alone; if it has statistics, a pair with their vector."""
    name, inputs, options, mask, cu_seqlens, reduction, given = call
    normalizer = (None, None) if given is None else _backend.coefficient(given, x)
    rest = (*inputs, *options, mask, cu_seqlens, reduction, *normalizer)
    if x.requires_grad and torch.is_grad_enabled():
        return apply(_Differentiable, x, call, rest)
    return getattr(_backend.ops, name)(x, *rest)


class _Differentiable(torch.autograd.Function):
    # The other tensors arrive inside tuples, where autograd does not take them for inputs.
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Loss, rest: tuple[Any, ...]) -> Any:
        name, inputs, options, mask, cu_seqlens, reduction, _ = call
        loss, *made = getattr(_backend.ops, name + "_training")(x, *rest)
        stats, made = (made[0], made[1:]) if name in STATS else (None, made)
        # `inputs` serve only a second derivative.
        save(ctx, (x, mask, cu_seqlens, *inputs, *made))
        ctx.constants = name, options, reduction, len(inputs)
        if stats is None:
            return loss
        ctx.mark_non_differentiable(stats)
        return loss, stats

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: object) -> tuple[Tensor | None, None, None]:
        if upstream is None:
            return None, None, None
        x, mask, cu_seqlens, *rest = ctx.saved_tensors
        name, options, reduction, count = ctx.constants
        if not torch.is_grad_enabled():
            op = _backend.ops.loss_backward
            return op(x, mask, cu_seqlens, reduction, upstream, *rest[count:]), None, None
        scale = rest[count][0]
        denominator = torch.where(scale == 0, 0, 1 / scale)
        call = Loss(name, tuple(rest[:count]), options, mask, cu_seqlens, reduction, denominator)
        twin = functools.partial(checked_loss, call=call)
        return twin_gradients(twin, [x], [upstream, None])[0], None, None
