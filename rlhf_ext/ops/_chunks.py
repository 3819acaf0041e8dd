"""The loop of `linear_logprobs`: large matrix products around the logits kernels.

Every product has an `out=` or works in place, which keeps autocast out of it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import result_dtype
from rlhf_ext.ops._vocabulary import SAVED_PER_ROW

# The logits held at once. Small chunks cost time: each goes over the weight and its gradient.
CHUNK_BYTES = 256 << 20
# Multiply-adds in a product below which dropping masked positions takes longer than computing them.
DROP_ABOVE = 1 << 21
_ROW_MULTIPLE = 128  # Whole tiles for the matrix products.

Positions = slice | Tensor


def drops(mask: Tensor, weight: Tensor) -> bool:
    """Whether masked positions are dropped before the product, or else zeroed."""
    return _backend.on_host(mask) and mask.numel() * weight.numel() > DROP_ABOVE


class _Chunks:
    """The positions to compute, and their logits in one buffer that every chunk reuses."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        mask: Tensor | None,
        product: torch.dtype,
    ) -> None:
        self.hidden, self.weight = hidden, weight.to(product)
        self.bias = None if bias is None else bias.to(product)
        self.tokens = tokens.reshape(-1)
        self.total = len(self.tokens)
        self.mask = None if mask is None else mask.reshape(-1).bool()
        self.kept = None
        if self.mask is not None and drops(self.mask, weight):
            self.kept, self.mask = self.mask.nonzero().squeeze(1), None
        self.count = self.total if self.kept is None else len(self.kept)

        vocabulary, width = weight.shape
        # A chunk may always be as large as the weight.
        rows = max(CHUNK_BYTES // (vocabulary * product.itemsize), width)
        self.rows = rows if rows < _ROW_MULTIPLE else rows - rows % _ROW_MULTIPLE
        self._buffer: Tensor | None = None

    def __iter__(self) -> Iterator[tuple[Positions, Tensor, tuple[Tensor, Tensor | None]]]:
        """Each chunk's flat positions, its hidden states, and its (tokens, mask)."""
        for begin in range(0, self.count, self.rows):
            span = slice(begin, min(begin + self.rows, self.count))
            positions = span if self.kept is None else self.kept[span]
            hidden = self._gather(positions).to(self.weight.dtype).contiguous()
            mask = None if self.mask is None else self.mask[positions]
            if mask is not None:
                hidden = torch.where(mask.unsqueeze(1), hidden, 0)
            yield positions, hidden, (self.tokens[positions], mask)

    def _gather(self, positions: Positions) -> Tensor:
        if self.hidden.dim() <= 2 or self.hidden.is_contiguous():
            return self.hidden.reshape(self.total, -1)[positions]
        # Flattening `hidden[:, :-1]` would copy all of it.
        if isinstance(positions, slice):
            positions = torch.arange(positions.start, positions.stop, device=self.hidden.device)
        index = []
        for size in reversed(self.hidden.shape[:-1]):
            index.append(positions % size)
            positions = positions // size
        return self.hidden[tuple(reversed(index))]

    def logits(self, hidden: Tensor) -> Tensor:
        if self._buffer is None:
            self._buffer = hidden.new_empty(len(hidden), len(self.weight))
        out = self._buffer[: len(hidden)]
        if self.bias is None:
            return torch.mm(hidden, self.weight.T, out=out)
        return torch.addmm(self.bias, hidden, self.weight.T, out=out)


@torch.no_grad()
def forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    mask: Tensor | None,
    temperature: float,
    product: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Log-probs, entropy, and the kernels' saved rows."""
    chunks = _Chunks(hidden, weight, bias, tokens, mask, product)
    dtype = result_dtype(hidden, weight, bias)
    logprobs, entropy = (hidden.new_zeros(hidden.shape[:-1], dtype=dtype) for _ in range(2))
    saved = hidden.new_zeros(chunks.total, SAVED_PER_ROW, dtype=torch.float64)
    for positions, states, targets in chunks:
        results = _backend.ops.token_logprobs(chunks.logits(states), *targets, temperature)
        for whole, part in zip((logprobs.view(-1), entropy.view(-1), saved), results, strict=True):
            whole[positions] = part.to(whole.dtype)
    return logprobs, entropy, saved


@torch.no_grad()
def backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    mask: Tensor | None,
    temperature: float,
    product: torch.dtype,
    saved: Tensor,
    of_logprobs: Tensor | None,
    of_entropy: Tensor | None,
    for_hidden: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of hidden, weight and bias; an empty tensor for each that is not wanted."""
    chunks = _Chunks(hidden, weight, bias, tokens, mask, product)
    upstream = [None if g is None else g.reshape(-1) for g in (of_logprobs, of_entropy)]
    of_hidden = hidden.new_zeros(hidden.shape if for_hidden else 0)
    of_weight: Tensor | None = None
    wide = torch.promote_types(product, torch.float32)
    of_bias = hidden.new_zeros(len(weight) if for_bias else 0, dtype=wide)

    for positions, states, (ids, keep) in chunks:
        rest: list[Any] = [ids, keep, temperature, saved[positions]]
        rest += [None if g is None else g[positions] for g in upstream]
        of_logits = chunks.logits(states)
        _backend.ops.token_logprobs_backward_(of_logits, *rest)

        if for_hidden:
            part = _product(of_logits, chunks.weight).to(hidden.dtype)
            if keep is not None:
                part = torch.where(keep.unsqueeze(1), part, 0)
            of_hidden.view(chunks.total, -1)[positions] = part
        if for_bias:
            of_bias += of_logits.sum(0, dtype=product)
        if not for_weight:
            continue
        if of_weight is None:
            of_weight = _product(of_logits.T, states)
        elif product == wide:
            of_weight.addmm_(of_logits.T, states)
        else:
            of_weight = of_weight.to(wide).add_(_product(of_logits.T, states))

    if of_weight is None:
        of_weight = weight.new_zeros(weight.shape) if for_weight else hidden.new_empty(0)
    return (
        of_hidden,
        of_weight.to(weight.dtype if for_weight else hidden.dtype),
        of_bias.to(bias.dtype if bias is not None and for_bias else hidden.dtype),
    )


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out=a.new_empty(len(a), b.shape[1]))
