"""How a per-token loss is declared.

A loss gives its formula to `per_token_loss`, checks its own arguments, and calls `run_loss`. Its
gradient flows to the first argument only.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import result_dtype

# The kernels take an index into this, so the order matters.
REDUCTIONS = ("none", "sum", "token_mean", "seq_mean_token_mean", "seq_mean_token_sum")
WITH_ROW_REDUCTIONS = (*REDUCTIONS, "row_sum", "row_mean")  # For `masked_reduce` alone.
# Each token's term of the loss, and its value of each statistic.
Terms = tuple[Tensor, list[Tensor]]


class Loss(NamedTuple):
    """A per-token loss: the name of its compiled op, and its formula in plain PyTorch."""

    name: str
    terms: Callable[..., Terms]
    stats: tuple[str, ...]  # Empty, or "tokens" and then those of `terms`.
    with_rows: bool = False  # Whether `terms` takes the batch's `Rows` first.


LOSSES: dict[str, Loss] = {}


def per_token_loss(
    name: str, *stats: str, with_rows: bool = False
) -> Callable[[Callable[..., Terms]], Loss]:
    """Declares the loss whose compiled op is `name`. It decorates the loss's plain formula.

    The formula takes the op's own arguments. It should branch by `torch.where`, so that the
    gradient at a tie is the documented one and not whatever `max` or `clamp` would give.
    """

    def declare(terms: Callable[..., Terms]) -> Loss:
        LOSSES[name] = loss = Loss(name, terms, ("tokens", *stats) if stats else (), with_rows)
        _register_fakes(loss)
        return loss

    return declare


def _register_fakes(loss: Loss) -> None:
    name = loss.name

    @_backend.fake(name + "_training")
    def training(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        *own, _mask, cu_seqlens, index, _normalizer, _number = arguments
        reduction = WITH_ROW_REDUCTIONS[index]
        dtype = result_dtype(x, *(a for a in own if isinstance(a, Tensor)))
        rows = x.shape[:-1] if cu_seqlens is None else (cu_seqlens.shape[0] - 1,)
        scales = 1 + math.prod(rows) if reduction in ("seq_mean_token_mean", "row_mean") else 1
        shape = {"none": x.shape, "row_sum": rows, "row_mean": rows}.get(reduction, ())
        return (
            x.new_empty(shape, dtype=dtype),
            *([x.new_empty(len(loss.stats), dtype=dtype)] if loss.stats else []),
            x.new_empty(scales, dtype=torch.float64),
            *([] if name == "masked_reduce" else [x.new_empty(x.shape, dtype=dtype)]),
        )

    @_backend.fake(name)
    def _(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        results = training(*arguments)
        return results[:2] if loss.stats else results[0]
