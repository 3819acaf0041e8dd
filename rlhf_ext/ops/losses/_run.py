"""Runs a per-token loss: by its kernels, with their hand-written backward, or in plain PyTorch."""

import functools
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._torch_private import apply, owns_last_saved
from rlhf_ext.ops._autograd import plain_gradients, save
from rlhf_ext.ops.losses._declaration import LOSSES, Loss
from rlhf_ext.ops.losses._reduction import Reduction, plain_loss

OVERWRITE_FROM = 1 << 17  # Tokens. Below this, `_may_overwrite` costs more than it saves.


def run_loss(
    loss: Loss,
    compiled: bool,
    x: Tensor,
    inputs: tuple[Tensor | None, ...],
    options: tuple[float | None, ...],
    reducing: Reduction,
) -> Any:
    """Computes a per-token loss. Returns it, or `(loss, stats)` if it has statistics.

    `compiled` chooses the kernels over the plain version. `x`, `inputs` and `options` are the op's
    own arguments: the trained tensor, the other tensors and the numbers.
    """
    if compiled:
        mask, cu_seqlens, reduction, given = reducing
        normalizer = (None, None) if given is None else _backend.coefficient(given, x)
        rest = (*inputs, *options, mask, cu_seqlens, reduction, *normalizer)
        if x.requires_grad and torch.is_grad_enabled():
            result = apply(_Differentiable, x, (loss.name, inputs, options, reducing, rest))
        else:
            result = getattr(_backend.ops, loss.name)(x, *rest)
        if not loss.stats:
            return result
    else:
        result = plain_loss(x, loss, inputs, options, reducing)
        if not loss.stats:
            return result[0]
    return result[0], dict(zip(loss.stats, result[1].unbind(), strict=True))


class _Differentiable(torch.autograd.Function):
    """A compiled loss with its hand-written backward."""

    # The other tensors arrive inside a tuple, where autograd does not take them for inputs.
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Any, ...]) -> Any:
        name, inputs, options, (mask, cu_seqlens, reduction, _), rest = call
        loss, *made = getattr(_backend.ops, name + "_training")(x, *rest)
        stats, made = (made[0], made[1:]) if LOSSES[name].stats else (None, made)
        # `inputs` are needed only for a second derivative.
        save(ctx, (x, mask, cu_seqlens, *inputs, *made))
        ctx.constants = name, options, reduction, len(inputs)
        if stats is None:
            return loss
        ctx.mark_non_differentiable(stats)
        return loss, stats

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: object) -> tuple[Tensor | None, None]:
        if upstream is None:
            return None, None
        x, mask, cu_seqlens, *rest = ctx.saved_tensors
        name, options, reduction, count = ctx.constants
        if not torch.is_grad_enabled():
            given, (scales, *derivatives) = (mask, cu_seqlens, reduction, upstream), rest[count:]
            if derivatives and _may_overwrite(ctx, derivatives[0], x, upstream):
                _backend.ops.loss_backward_(*derivatives, *given, scales)
                return derivatives[0], None
            return _backend.ops.loss_backward(x, *given, scales, *derivatives), None
        scale = rest[count][0]
        plain = functools.partial(
            plain_loss,
            loss=LOSSES[name],
            inputs=tuple(rest[:count]),
            options=options,
            reducing=(mask, cu_seqlens, reduction, torch.where(scale == 0, 0, 1 / scale)),
        )
        return plain_gradients(plain, [x], [upstream, None])[0], None


def _may_overwrite(ctx: Any, derivatives: Tensor, x: Tensor, upstream: Tensor) -> bool:
    """Whether backward should write the gradient over them, as fresh memory is slow on CPU."""
    if not (derivatives.is_cpu and _backend.has_values(derivatives)):
        return False
    fits = derivatives.numel() >= OVERWRITE_FROM and derivatives.dtype == x.dtype
    return fits and derivatives.is_contiguous() and owns_last_saved(ctx, upstream)


@_backend.fake("loss_backward")
def _(x: Tensor, *arguments: object) -> Tensor:
    return x.new_empty(x.shape)


@_backend.fake("loss_backward_")
def _(*arguments: object) -> None:
    return None
