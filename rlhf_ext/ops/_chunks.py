"""The chunked loop of `linear_logprobs`: large matrix products around the logits kernels.

Every product has an `out=` or works in place, which keeps autocast out of it.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import result_dtype
from rlhf_ext.ops._vocabulary import SAVED_PER_ROW

# Bytes of logits held at once. Small chunks are slow: each goes over the weight and its gradient.
CHUNK_BYTES = 256 << 20
# With fewer multiply-adds than this, dropping masked positions takes longer than computing them.
DROP_ABOVE = 1 << 21
# From this many positions on, padding the vocabulary saves a GPU more time than it costs.
ALIGN_FROM = 128
_ROW_MULTIPLE = 128  # Whole tiles for the matrix products.
_VOCABULARY_MULTIPLE = 64

Positions = slice | Tensor


def drops(mask: Tensor, weight: Tensor) -> bool:
    """Whether masked positions are dropped before the matrix product, rather than zeroed."""
    return _backend.on_host(mask) and mask.numel() * weight.numel() > DROP_ABOVE


def aligned(
    weight: Tensor, bias: Tensor | None, tokens: Tensor
) -> tuple[Tensor, Tensor | None, Tensor]:
    """On a GPU, pads the vocabulary to an aligned size, with tokens of probability 0.

    cuBLAS's fast 16-bit kernels need each row of logits to start on a multiple of 16 bytes.
    """
    size = len(weight)
    fits = weight.element_size() > 2 or size % 8 == 0
    if fits or _backend.on_host(weight) or tokens.numel() < ALIGN_FROM:
        return weight, bias, tokens
    extra = -size % _VOCABULARY_MULTIPLE
    bias = F.pad(weight.new_zeros(size) if bias is None else bias, (0, extra), value=-math.inf)
    return F.pad(weight, (0, 0, 0, extra)), bias, tokens.where(tokens < size, -1)


class _Chunks:
    """Splits the positions into chunks, and computes each one's logits in one reused buffer."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        mask: Tensor | None,
        product: torch.dtype,
    ) -> None:
        self.hidden = hidden
        self.weight, self.bias, self.tokens = aligned(
            weight.to(product), None if bias is None else bias.to(product), tokens.reshape(-1)
        )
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
    """Computes log-probs and entropy by chunks. Also returns what backward needs of each row."""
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
    size = len(weight)
    wide = torch.promote_types(product, torch.float32)
    of_bias = hidden.new_zeros(size if for_bias else 0, dtype=wide)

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
            of_bias += of_logits.sum(0, dtype=product)[:size]
        if for_weight and chunks.count <= chunks.rows:
            of_weight = _product(of_logits.T, states)
        elif for_weight:
            of_weight = _add_product(of_weight, of_logits.T, states)
        del of_logits

    del chunks  # Frees the logits before the weight's gradient is copied to its own dtype.
    if of_weight is not None:
        of_weight = of_weight[:size].detach()  # Autograd will not add to a view in place.
    if of_weight is None:
        of_weight = weight.new_zeros(weight.shape) if for_weight else hidden.new_empty(0)
    return (
        of_hidden,
        of_weight.to(weight.dtype if for_weight else hidden.dtype),
        of_bias.to(bias.dtype if bias is not None and for_bias else hidden.dtype),
    )


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out=a.new_empty(len(a), b.shape[1]))


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """`total + a @ b` in at least float32, in place. None stands for 0."""
    wide = torch.promote_types(a.dtype, torch.float32)
    if a.dtype == wide:
        return _product(a, b) if total is None else total.addmm_(a, b)
    # From Ampere on, cuBLAS adds a 16-bit product to float32 without an extra pass.
    if not (
        a.is_cuda and torch.version.cuda and torch.cuda.get_device_capability(a.device)[0] >= 8
    ):
        return _product(a, b).to(wide) if total is None else total.add_(_product(a, b))
    if total is None:
        return torch.mm(a, b, wide, out=a.new_empty(len(a), b.shape[1], dtype=wide))
    return torch.addmm(total, a, b, wide, out=total)
