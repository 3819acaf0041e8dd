"""Attention for one new token a row, over a prefix that rows may share and a tail of its own."""

import math

import torch
from torch import Tensor

from rlhf_ext import _backend

WIDEST_HEAD = 256  # kWidestHead in csrc/math/decode_attention.h.


def decode_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    prefix_nodes: Tensor,
    extents: Tensor,
    longest_tail: int,
    *,
    scale: float,
    firsts: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Each query's softmax-weighted mean of its row's values, computed in float32.

    Neighbouring rows with the same prefix read it together. All lengths are read on the device.

    Args:
        queries: `[rows, heads, width]`.
        keys, values: `[key heads, nodes, width]`, a pool of all rows' tokens.
        prefix_nodes: `[prefixes, longest]` in int32, the nodes of each prefix in their order.
        extents: `[rows, 4]` in int32: the row's prefix, that prefix's length, the first node of
            the row's tail, and the tail's length with the new token.
        longest_tail: no tail is longer.
        scale: what the products are multiplied by.
        firsts: `[rows]`, the first position that the row sees, as under a sliding window.
        sinks: `[heads]`, one more logit in each head's softmax, which has no value.
        softcap: scaled products x become `softcap * tanh(x / softcap)`.

    Returns:
        `[rows, heads, the values' width]`, in the values' dtype. It has no gradient.
    """
    has_kernel = values.dtype != torch.float64 and _backend.serves(queries, differentiable=False)
    op = _backend.ops.decode_attention if has_kernel else _plain
    tables = prefix_nodes, extents, longest_tail, firsts
    return op(queries, keys, values, *tables, sinks, scale, softcap or 0.0)


@torch.no_grad()
def _plain(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    prefix_nodes: Tensor,
    extents: Tensor,
    longest_tail: int,
    firsts: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    prefixes, lengths, tails, tail_lengths = extents.long()[:, :, None].unbind(1)
    at = torch.arange(prefix_nodes.shape[1] + longest_tail, device=queries.device)
    in_prefix = prefix_nodes[prefixes, at.clamp(max=prefix_nodes.shape[1] - 1)]
    nodes = torch.where(at < lengths, in_prefix, tails + at - lengths).clamp(0, keys.shape[1] - 1)
    seen = (at < lengths + tail_lengths) & (at >= (0 if firsts is None else firsts[:, None]))

    wide = torch.promote_types(values.dtype, torch.float32)
    # What no row sees may never have been written.
    own_keys, own_values = (x[:, nodes].to(wide).where(seen[..., None], 0) for x in (keys, values))
    grouped = queries.to(wide).unflatten(1, (len(keys), -1))
    with torch.autocast(queries.device.type, enabled=False):
        logits = scale * torch.einsum("rhgd,hrtd->rhgt", grouped, own_keys)
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        logits = logits.where(seen[:, None, None], -math.inf)
        sink = logits.new_full((), torch.finfo(wide).min) if sinks is None else sinks.to(wide)
        sink = sink.expand(queries.shape[:2]).reshape(*logits.shape[:3], 1)
        weights = torch.cat([logits, sink], -1).softmax(-1)[..., :-1]
        means = torch.einsum("rhgt,hrtd->rhgd", weights, own_values)
    return means.flatten(1, 2).to(values.dtype).contiguous()


@_backend.fake("decode_attention")
def _(queries: Tensor, keys: Tensor, values: Tensor, *rest: object) -> Tensor:
    return values.new_empty(*queries.shape[:2], values.shape[2])
