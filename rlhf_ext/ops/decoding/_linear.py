"""A linear layer on a CPU at few rows, where a general matrix product spends its time packing."""

import functools

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._torch_private import cpu_multiplies

# Up to this many rows the kernel is faster than torch's product.
_MOST_ROWS = 128
# The same where the processor multiplies in 16 bits itself. Up to here, memory is the limit.
_MOST_ROWS_BESIDE_16_BIT_UNITS = 4
_HALVES = (torch.bfloat16, torch.float16)


@functools.cache
def _most_rows(dtype: torch.dtype, in_float32: bool) -> float:
    if dtype not in _HALVES:
        return _MOST_ROWS if dtype == torch.float32 else 0
    if cpu_multiplies(dtype) and not in_float32:
        return _MOST_ROWS_BESIDE_16_BIT_UNITS
    return float("inf")  # Torch would convert the whole weight, or each element at each use.


def suits_few_rows(inputs: Tensor, weight: Tensor, in_float32: bool = False) -> bool:
    """Whether `few_rows_linear` takes these, and is the fastest way to multiply them."""
    return (
        _backend.on_host(weight)
        and inputs.dtype == weight.dtype
        and inputs.numel() <= _most_rows(weight.dtype, in_float32) * inputs.shape[-1]
        and weight.is_contiguous()
        and _backend.serves(inputs, differentiable=False)
    )


def few_rows_linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    is_transposed: bool = False,
    in_float32: bool = False,
) -> Tensor:
    """`F.linear` with no gradient. It reads each weight once, and adds in float32.

    Args:
        is_transposed: the weight is `[inputs, outputs]`, as in GPT-2's `Conv1D`.
        in_float32: the result is not rounded to the inputs' dtype.
    """
    return _backend.ops.few_rows_linear(inputs, weight, bias, is_transposed, in_float32)


@_backend.fake("few_rows_linear")
def _(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool, in_float32: bool
) -> Tensor:
    shape = *inputs.shape[:-1], weight.shape[is_transposed]
    return inputs.new_empty(shape, dtype=torch.float32 if in_float32 else inputs.dtype)
