"""What attention and the recurrent layers have in common when they run over a prefix tree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The keyword argument of a model's call that takes the tree to its convolutions and scans.
KEYWORD = "prefix_tree"


class NotSharedError(RuntimeError):
    """The model does something that cannot be done on a prefix tree."""


class _Take(torch.autograd.Function):
    """`index_select`, whose backward adds up in float32: a prefix may have hundreds of rows."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index.to(source.device), source.shape
        return source.index_select(0, ctx.index)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        wide = upstream.to(torch.promote_types(upstream.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add_(0, ctx.index, wide).to(upstream.dtype), None


take: Callable[[Tensor, Tensor], Tensor] = _Take.apply
