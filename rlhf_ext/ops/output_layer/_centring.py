"""Casts the output layer's weight to 16 bits, after taking the mean row from every row.

That moves all of a position's logits by the same amount, which changes no softmax and no gradient.
It brings them near 0, where 16 bits are finest: GPT-2's lie near -100, in steps of 0.5.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._torch_private import apply
from rlhf_ext.ops.decoding import few_rows_linear, suits_few_rows
from rlhf_ext.ops.output_layer._products import product_dtype, project, widens_inside
from rlhf_ext.ops.vocabulary import Shard

# Elements that a CPU subtracts at once. It makes a wide copy of them, which should stay in cache.
_BLOCK = 1 << 18


def narrows(weight: Tensor, product: torch.dtype) -> bool:
    """Whether a product in that dtype would round a wider weight to 16 bits."""
    return product.itemsize == 2 < weight.itemsize


def centred(weight: Tensor, dtype: torch.dtype, shard: Shard | None, plain: bool) -> Tensor:
    """`weight` less its mean row, in `dtype`. With `plain`, by ops that torch can transform."""
    # Rounded, so that the order of the sum does not show. Any row that is finite will do.
    mean = _mean_row(weight.detach(), shard).to(dtype).nan_to_num(0, 0, 0).to(weight.dtype)
    if plain or not _backend.has_values(weight):
        return (weight - mean).to(dtype)
    return apply(_Subtract, weight, mean, dtype)


def _mean_row(weight: Tensor, shard: Shard | None) -> Tensor:
    if shard is None:
        return weight.mean(0)
    sums = torch.cat([weight.sum(0), weight.new_full((1,), len(weight))])
    dist.all_reduce(sums, group=shard.group)
    return sums[:-1] / sums[-1]


class _Subtract(torch.autograd.Function):
    """`(weight - row).to(dtype)`, with no wide copy of the weight in between."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, row: Tensor, dtype: torch.dtype) -> Tensor:
        result = weight.new_empty(weight.shape, dtype=dtype)
        rows = max(_BLOCK // len(row), 1) if weight.is_cpu else len(weight)
        for source, target in zip(weight.split(rows), result.split(rows), strict=True):
            torch.sub(source, row, out=target)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream, None, None  # Autograd casts it to the weight's dtype.


@torch.no_grad()
def logits_function(
    weight: Tensor, bias: Tensor | None, softcap: float | None
) -> Callable[[Tensor], Tensor]:
    """Prepares the weight once, and returns a function from hidden states to their logits.

    A sampler draws from these. They are those of `float32_logits=True`, before any scale or cap.
    Without a cap they may be off by a constant for each position.
    """
    product = product_dtype(weight)
    wide = torch.promote_types(product, torch.float32)
    if softcap is None and narrows(weight, product):
        weight = centred(weight, product, None, False)
    weight, bias = weight.to(product), None if bias is None else bias.to(product)
    operands = product if widens_inside(weight) else wide
    widened = functools.cache(lambda: weight.to(operands))

    def logits_of(hidden: Tensor) -> Tensor:
        hidden = hidden.to(product)
        if suits_few_rows(hidden, weight, in_float32=True):
            return few_rows_linear(hidden, weight, bias, in_float32=True)
        rows = hidden.flatten(0, -2).to(operands)
        logits = rows.new_empty(len(rows), len(weight), dtype=wide)
        project(logits, rows, widened(), bias)
        return logits.unflatten(0, hidden.shape[:-1])

    return logits_of
