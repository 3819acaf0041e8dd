"""What all per-token losses share: masking, the reductions, autograd and the fake kernels.

A loss declares its formula with `per_token_loss`, checks its own arguments, and calls `run_loss`.
Its gradient flows to the first argument only.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import Batch, option, result_dtype
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._autograd import apply, plain_gradients, save
from rlhf_ext.ops._rows import Rows, coefficient

# The kernels take an index into this, so the order matters.
REDUCTIONS = ("none", "sum", "token_mean", "seq_mean_token_mean", "seq_mean_token_sum")
OVERWRITE_FROM = 1 << 17  # Tokens. Below this, `_may_overwrite` costs more than it saves.

# Each token's term of the loss, and its value of each statistic.
Terms = tuple[Tensor, list[Tensor]]
# The mask, cu_seqlens, the reduction's index and the normalizer.
Reduction = tuple[Tensor | None, Tensor | None, int, Tensor | float | None]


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


def check_reduction(
    batch: Batch,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    reduction: str,
    normalizer: Tensor | float | None,
) -> Reduction:
    """Checks `reduction` and `normalizer`, and packs them with the rows' layout."""
    index = option("reduction", reduction, REDUCTIONS)
    if normalizer is not None:
        if reduction in ("none", "sum"):
            raise ArgumentValueError(
                f"normalizer needs a reduction with a denominator, got reduction={reduction!r}"
            )
        normalizer = batch.coefficient("normalizer", normalizer)
    return mask, cu_seqlens, index, normalizer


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
        result = _plain_loss(x, loss, inputs, options, reducing)
        if not loss.stats:
            return result[0]
    return result[0], dict(zip(loss.stats, result[1].unbind(), strict=True))


def _plain_loss(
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
    reduction = REDUCTIONS[index]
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
    # slope is NaN. For the same reason a denominator of 0 detaches.
    x = rows.select(x.to(dtype) * rows.validity)
    if reduction not in ("none", "sum"):
        x = torch.where(denominator == 0, x.detach(), x)
    constants = [None if other is None else constant(other) for other in inputs]
    terms, stats = loss.terms(*[rows] * loss.with_rows, x, *constants, *options)
    terms = rows.select(terms)

    means = [rows.select(stat.to(dtype)).sum() / tokens.clamp(min=1) for stat in stats]
    summary = torch.stack([tokens.to(dtype), *means]) * rows.validity
    if reduction == "none":
        return terms * rows.validity, summary
    if reduction == "seq_mean_token_mean":
        terms = terms / rows.spread(counts).clamp(min=1)
    total = terms.sum()
    if reduction != "sum":
        total = torch.where(
            denominator == 0, 0, total / torch.where(denominator == 0, 1, denominator)
        )
    return total * rows.validity, summary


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
            given, (scales, *slopes) = (mask, cu_seqlens, reduction, upstream), rest[count:]
            if slopes and _may_overwrite(ctx, slopes[0], x, upstream):
                _backend.ops.loss_backward_(*slopes, *given, scales)
                return slopes[0], None
            return _backend.ops.loss_backward(x, *given, scales, *slopes), None
        scale = rest[count][0]
        plain = functools.partial(
            _plain_loss,
            loss=LOSSES[name],
            inputs=tuple(rest[:count]),
            options=options,
            reducing=(mask, cu_seqlens, reduction, torch.where(scale == 0, 0, 1 / scale)),
        )
        return plain_gradients(plain, [x], [upstream, None])[0], None


def _may_overwrite(ctx: Any, slopes: Tensor, x: Tensor, upstream: Tensor) -> bool:
    """Whether backward should write the gradient over the slopes. Fresh memory is slow on CPU."""
    if not (slopes.is_cpu and _backend.has_values(slopes) and slopes.numel() >= OVERWRITE_FROM):
        return False
    # Under vmap over backward, or with retain_graph, they are needed more than once.
    batched = torch._C._functorch.is_legacy_batchedtensor(upstream)
    if batched or torch._C._are_functorch_transforms_active():
        return False
    # What a saved-tensor hook hands back is the hook's memory, which it may use again.
    if ctx._raw_saved_tensors[-1].unpack_hook is not None:
        return False
    last_use = not torch._C._autograd._get_current_graph_task_keep_graph()
    return last_use and slopes.dtype == x.dtype and slopes.is_contiguous()


def _register_fakes(loss: Loss) -> None:
    name = loss.name

    @_backend.fake(name + "_training")
    def training(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        *own, _mask, cu_seqlens, index, _normalizer, _number = arguments
        reduction = REDUCTIONS[index]
        dtype = result_dtype(x, *(a for a in own if isinstance(a, Tensor)))
        rows = math.prod(x.shape[:-1]) if cu_seqlens is None else cu_seqlens.shape[0] - 1
        scales = 1 + rows if reduction == "seq_mean_token_mean" else 1
        return (
            x.new_empty(x.shape if reduction == "none" else (), dtype=dtype),
            *([x.new_empty(len(loss.stats), dtype=dtype)] if loss.stats else []),
            x.new_empty(scales, dtype=torch.float64),
            *([] if name == "masked_reduce" else [x.new_empty(x.shape, dtype=dtype)]),
        )

    @_backend.fake(name)
    def _(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        results = training(*arguments)
        return results[:2] if loss.stats else results[0]


@_backend.fake("loss_backward")
def _(x: Tensor, *arguments: object) -> Tensor:
    return x.new_empty(x.shape)


@_backend.fake("loss_backward_")
def _(*arguments: object) -> None:
    return None


def masked_reduce(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """The sum or mean of the unmasked entries: for an entropy bonus, or a loss of your own.

    Args:
        x: `[..., T]`.
        mask: `[..., T]`. Whatever a masked position holds reaches no result and no gradient.
        reduction: "none" (per token), "sum", "token_mean" (the sum over the number of unmasked
            tokens), "seq_mean_token_mean" (the sum of the rows' means over the number of non-empty
            rows) or "seq_mean_token_sum" (the sum over the number of non-empty rows).
        normalizer: a number or 0-d tensor that replaces the denominator; 0 gives 0. Given the
            whole batch's count, the results of its micro-batches add up to the whole batch's.
        cu_seqlens: `[S + 1]` row offsets. Token tensors are then `[N]` or `[1, N]`, and
            per-row ones `[S]`.
    """
    batch = Batch("x", x, cu_seqlens)
    batch.mask(mask)
    reducing = check_reduction(batch, mask, cu_seqlens, reduction, normalizer)
    return run_loss(unchanged_terms, serves(x), x, (), (), reducing)


@per_token_loss("masked_reduce")
def unchanged_terms(x: Tensor) -> Terms:
    """The formula of `masked_reduce`: each token's term is `x` itself."""
    return x, []
