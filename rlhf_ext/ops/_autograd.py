"""Runs any of the losses with its hand-written backward, and what other backwards share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._checks import Loss
from rlhf_ext.reference._losses import checked_loss


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """Saves `tensors` for a backward that gets None for the outputs that were not used."""
    if not torch.compiler.is_compiling():
        # Rollouts are often made in inference mode, whose tensors cannot be saved.
        tensors = tuple(t.clone() if t is not None and t.is_inference() else t for t in tensors)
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


def run_loss(x: Tensor, call: Loss) -> tuple[Tensor, Tensor]:
    """The loss, differentiable in `x` alone, and its statistics as one vector."""
    normalizer = _backend.coefficient(call.normalizer, x)
    if x.requires_grad and torch.is_grad_enabled():
        return _Differentiable.apply(x, call, normalizer)
    return _forward(x, call, normalizer)[:2]


_Normalizer = tuple[Tensor | None, float | None]


def _run(name: str, x: Tensor, call: Loss, *rest: object) -> Any:
    op = getattr(_backend.ops, name)
    return op(x, *call.inputs, *call.options, call.mask, call.cu_seqlens, call.reduction, *rest)


def _forward(x: Tensor, call: Loss, normalizer: _Normalizer) -> tuple[Tensor, Tensor, Tensor]:
    return _run(call.name, x, call, *normalizer)


class _Differentiable(torch.autograd.Function):
    # The other tensors arrive inside `call`, where autograd does not take them for inputs.
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Loss, normalizer: _Normalizer) -> tuple[Tensor, Tensor]:
        loss, stats, scales = _forward(x, call, normalizer)
        save(ctx, x, scales, call.mask, call.cu_seqlens, *call.inputs)
        ctx.constants = call.name, call.options, call.reduction
        ctx.mark_non_differentiable(stats)
        return loss, stats

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: object) -> tuple[Tensor | None, None, None]:
        if upstream is None:
            return None, None, None
        x, scales, mask, cu_seqlens, *inputs = ctx.saved_tensors
        name, options, reduction = ctx.constants
        call = Loss(name, tuple(inputs), options, mask, cu_seqlens, reduction, None)
        if torch.is_grad_enabled():
            denominator = torch.where(scales[0] == 0, 0, 1 / scales[0])
            twin = functools.partial(checked_loss, call=call._replace(normalizer=denominator))
            return twin_gradients(twin, [x], [upstream, None])[0], None, None
        return _run(name + "_backward", x, call, scales, upstream), None, None
