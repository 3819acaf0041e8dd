"""Runs any of the losses, with its hand-written backward."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend, reference
from rlhf_ext._checks import Loss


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
        saved = [call.mask, call.cu_seqlens, *call.inputs]
        if not torch.compiler.is_compiling():
            # Rollouts are often made in inference mode, whose tensors cannot be saved.
            saved = [t.clone() if t is not None and t.is_inference() else t for t in saved]
        ctx.save_for_backward(x, scales, *saved)
        ctx.constants = call.name, call.options, call.reduction
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)
        return loss, stats

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: object) -> tuple[Tensor | None, None, None]:
        if upstream is None:
            return None, None, None
        x, scales, mask, cu_seqlens, *inputs = ctx.saved_tensors
        name, options, reduction = ctx.constants
        call = Loss(name, tuple(inputs), options, mask, cu_seqlens, reduction, None)
        if torch.is_grad_enabled():
            return _differentiable_gradient(x, call, scales, upstream), None, None
        return _run(name + "_backward", x, call, scales, upstream), None, None


def _differentiable_gradient(x: Tensor, call: Loss, scales: Tensor, upstream: Tensor) -> Tensor:
    """For create_graph=True: the twin's gradient, which autograd can differentiate again."""
    denominator = torch.where(scales[0] == 0, 0, 1 / scales[0])
    loss, _ = reference._loss(x, call._replace(normalizer=denominator))
    return torch.autograd.grad(loss, x, upstream, create_graph=True)[0]
