"""The reverse scan itself, with gradients."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import Batch, result_dtype
from rlhf_ext._backend import serves
from rlhf_ext._torch_private import apply
from rlhf_ext.ops._autograd import save
from rlhf_ext.ops._rows import following, widest
from rlhf_ext.ops.returns._gae import empty_result


def reverse_scan(terms: Tensor, factors: Tensor, *, dim: int) -> Tensor:
    """Solves `z[t] = terms[t] + factors[t] * z[t + 1]` along `dim`, with z = 0 after the end.

    Every kind of discounted return is such a scan: Retrace (Munos et al. 2016) and the
    differentiable lambda-returns of Dreamer (Hafner et al. 2020) are a few lines on top of it.

    Args:
        terms: any shape. It gets a gradient.
        factors: like `terms`, and it gets one too. A factor of exactly 0 cuts: no NaN crosses it.
        dim: the time axis.
    """
    batch = Batch("terms", terms)
    batch.per_token("factors", factors)
    dim = batch.axis(dim)
    return (_compiled if serves(terms) else _plain)(terms, factors, dim)


def _compiled(terms: Tensor, factors: Tensor, dim: int) -> Tensor:
    if torch.is_grad_enabled() and (terms.requires_grad or factors.requires_grad):
        # torch.compile takes no tensor twice.
        return apply(
            _Differentiable, terms, terms.view_as(terms) if factors is terms else factors, dim
        )
    return _backend.ops.reverse_scan(terms, factors, dim)


def _passed(later: Tensor, cut: Tensor) -> Tensor:
    """`later`, with 0 in place of what is not finite behind a cut."""
    # What is finite stays: a factor of 0 has a gradient like any other.
    return torch.where(cut, later.nan_to_num(0, 0, 0), later)


def _plain(terms: Tensor, factors: Tensor, dim: int) -> Tensor:
    """Each round doubles the number of terms that a position has summed."""
    dtype = result_dtype(terms, factors)
    z, factors = (x.to(widest(x, dtype)).movedim(dim, -1) for x in (terms, factors))
    reach, cut = 1, factors == 0
    while reach <= max(z.shape[-1], 1):  # The 0 after the end is a term too.
        z = z + factors * _passed(following(z, reach, 0), cut)
        factors = factors * _passed(following(factors, reach, 0), cut)
        cut = cut | following(cut, reach, False)  # A product that only underflowed is no cut.
        reach *= 2
    return z.movedim(-1, dim).to(dtype).contiguous()


def _next(x: Tensor, dim: int) -> Tensor:
    """`x[t + 1]`, and 0 at the end."""
    first = min(x.shape[dim], 1)
    rest = x.narrow(dim, first, x.shape[dim] - first)
    return torch.cat([rest, torch.zeros_like(x.narrow(dim, 0, first))], dim)


class _Differentiable(torch.autograd.Function):
    """The compiled scan. Its backward is the same scan the other way, so it has one too."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, factors: Tensor, dim: int) -> Tensor:
        z = _backend.ops.reverse_scan(terms, factors, dim)
        save(ctx, (factors, z if factors.requires_grad else None))
        ctx.dim, ctx.dtype = dim, terms.dtype
        return z

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None
        (factors, z), dim = ctx.saved_tensors, ctx.dim
        if not torch.is_grad_enabled():
            grad_z, grad_factors = _backend.ops.reverse_scan_backward(upstream, factors, z, dim)
            return grad_z.to(ctx.dtype), None if z is None else grad_factors.to(factors.dtype), None
        grad_z = _compiled(upstream.flip(dim), _next(factors.flip(dim), dim), dim).flip(dim)
        grad_factors = None
        if z is not None:
            grad_factors = (grad_z * _passed(_next(z, dim), factors.logical_not())).to(
                factors.dtype
            )
        return grad_z.to(ctx.dtype), grad_factors, None


@_backend.fake("reverse_scan")
def _(terms: Tensor, factors: Tensor, dim: int) -> Tensor:
    return empty_result(terms, factors)


@_backend.fake("reverse_scan_backward")
def _(upstream: Tensor, factors: Tensor, z: Tensor | None, dim: int) -> tuple[Tensor, Tensor]:
    grad_z = empty_result(upstream, factors, z)
    return grad_z, grad_z.new_empty(0 if z is None else z.shape)
