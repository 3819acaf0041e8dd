"""The reductions of per-token terms to a loss: their checks, and their plain-PyTorch form."""

import torch
from torch import Tensor

from rlhf_ext._arguments import Batch, option, result_dtype
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._rows import Rows, coefficient, widest
from rlhf_ext.ops.losses._declaration import REDUCTIONS, WITH_ROW_REDUCTIONS, Loss

_UNDIVIDED = ("none", "sum", "row_sum", "row_mean")  # They have no denominator to replace.
# The mask, cu_seqlens, the reduction's index and the normalizer.
Reduction = tuple[Tensor | None, Tensor | None, int, Tensor | float | None]


def check_reduction(
    batch: Batch,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    reduction: str,
    normalizer: Tensor | float | None,
    choices: tuple[str, ...] = REDUCTIONS,
) -> Reduction:
    """Checks `reduction` and `normalizer`, and packs them with the rows' layout."""
    index = option("reduction", reduction, choices)
    if normalizer is not None:
        if reduction in _UNDIVIDED:
            raise ArgumentValueError(
                f"normalizer needs a reduction with a denominator, got reduction={reduction!r}"
            )
        normalizer = batch.coefficient("normalizer", normalizer)
    return mask, cu_seqlens, index, normalizer


def plain_loss(
    x: Tensor,
    loss: Loss,
    inputs: tuple[Tensor | None, ...],
    options: tuple[float | None, ...],
    reducing: Reduction,
) -> tuple[Tensor, Tensor]:
    """Computes a loss in plain PyTorch. Returns it, and its statistics as one vector."""
    mask, cu_seqlens, index, normalizer = reducing
    dtype = result_dtype(x, *inputs)
    rows = Rows(x, mask, cu_seqlens)
    reduction = WITH_ROW_REDUCTIONS[index]
    counts = rows.counts()
    tokens = counts.sum()
    denominator = tokens if reduction == "token_mean" else (counts > 0).sum()
    if normalizer is not None:
        denominator = coefficient("normalizer", normalizer, x.new_empty((), dtype=dtype))

    def constant(other: Tensor) -> Tensor:
        other = other.detach().to(dtype)
        if other.dim() != x.dim() or other.shape != x.shape:
            other = rows.spread(other.reshape(counts.shape))
        return rows.select(other)

    # Inputs are selected before the formula as well as after it: a gradient of 0 times a NaN
    # derivative is NaN. For the same reason a denominator of 0 detaches.
    x = rows.select(x.to(dtype) * rows.validity)
    if reduction not in _UNDIVIDED:
        x = torch.where(denominator == 0, x.detach(), x)
    constants = [None if other is None else constant(other) for other in inputs]
    terms, stats = loss.terms(*[rows] * loss.with_rows, x, *constants, *options)
    terms = rows.select(terms)

    means = [rows.select(stat.to(dtype)).sum() / tokens.clamp(min=1) for stat in stats]
    summary = torch.stack([tokens.to(dtype), *means]) * rows.validity
    if reduction == "none":
        return terms * rows.validity, summary
    if reduction in ("row_sum", "row_mean"):
        sums = rows.sums(terms.to(widest(terms, dtype)))
        sums = sums / counts.clamp(min=1) if reduction == "row_mean" else sums
        return sums.to(dtype) * rows.validity, summary
    if reduction == "seq_mean_token_mean":
        terms = terms / rows.spread(counts).clamp(min=1)
    total = terms.sum()
    if reduction != "sum":
        total = torch.where(
            denominator == 0, 0, total / torch.where(denominator == 0, 1, denominator)
        )
    return total * rows.validity, summary
