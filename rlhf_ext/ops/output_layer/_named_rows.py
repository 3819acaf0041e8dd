"""Log-probs under a support, from only the rows of the weight that the ids name."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import result_dtype
from rlhf_ext.ops.output_layer._call import Call, Layer
from rlhf_ext.ops.output_layer._ways import Found, Recompute, Way
from rlhf_ext.ops.vocabulary import PADDING, Gradients, Partial, check_sharded_ids, named_ids

_NAMED_ONLY = -1  # As a `start`: column i of the logits is a position's i-th id.


def _inputs(call: Any) -> tuple[Tensor, Tensor]:
    """The hidden states as a matrix, and the ids as rows of this rank's weight."""
    ids = named_ids(call.formula, 2)
    hidden = call.layer.hidden.to(call.layer.product).reshape(-1, call.layer.hidden.shape[-1])
    return hidden, ids if call.shard is None else ids - call.shard.start


def _operands(layer: Layer, ids: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """The weight and the bias in the product's dtype, and `ids` as their rows.

    Where that takes a cast and the ids are few, it gathers their rows first.
    """
    weight, bias = layer.weight, layer.bias
    if weight.dtype == layer.product or not 0 < ids.numel() < len(weight):
        return *layer.cast()[1:3], ids
    rows = ids.clamp(0, len(weight) - 1).flatten()
    named = layer._replace(weight=weight[rows], bias=None if bias is None else bias[rows])
    places = torch.arange(len(rows), device=ids.device).where(rows == ids.flatten(), PADDING)
    return *named.cast()[1:3], places.view(ids.shape)


class NamedRows(Way):
    """The way that needs no matrix product. Only the entropy, and its gradient, take the tiles."""

    @classmethod
    def forward(cls, call: Any) -> Partial:
        if call.formula.with_entropy:
            return Recompute.forward(call)
        layer, (hidden, ids) = call.layer, _inputs(call)
        validity = check_sharded_ids(call.formula, 2, call.shard, len(layer.weight))
        logits = _backend.ops.row_dots(
            hidden, *_operands(layer, ids), layer.logits != layer.product
        )
        if call.shard is not None:
            dist.all_reduce(logits, group=call.shard.group)
        return call.formula.forward(logits.mul_(validity.unsqueeze(1)), _NAMED_ONLY)

    @classmethod
    def backward(cls, call: Call, saved: Sequence[Tensor], grads: Gradients, wanted: Any) -> Found:
        if len(grads) > 1 and grads[1] is not None:
            return Recompute.backward(call, saved, grads, wanted)
        (hidden, ids), (_, picked), add_up = _inputs(call), saved, _backend.ops.row_sums
        layer, (count, each) = call.layer, ids.shape
        grad_logits = call.formula.backward(picked, _NAMED_ONLY, saved, grads).view(-1)
        gradients: list[Tensor | None] = [None] * 3
        if wanted[0]:
            offsets = each * torch.arange(count + 1, device=ids.device)
            like = layer.hidden.new_empty(()).expand(hidden.shape)
            weight, _, rows = _operands(layer, ids)
            gradients[0] = add_up(like, weight, grad_logits, rows, offsets)
        if wanted[1] or wanted[2]:
            # Sorted by id, the entries are the same sparse matrix transposed.
            rows, order = ids.reshape(-1).sort(stable=True)
            offsets = torch.searchsorted(
                rows, torch.arange(len(layer.weight) + 1, device=ids.device)
            )
            transposed = grad_logits[order], order // max(each, 1), offsets
            if wanted[1]:
                gradients[1] = add_up(layer.weight, hidden, *transposed)
            if wanted[2] and layer.bias is not None:
                column = add_up(layer.bias[:, None], hidden.new_ones(count, 1), *transposed)
                gradients[2] = column[:, 0]
        return gradients


@_backend.fake("row_dots")
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, wide: bool) -> Tensor:
    dtype = result_dtype(hidden, weight, bias) if wide else hidden.dtype
    return hidden.new_empty(ids.shape, dtype=dtype)


@_backend.fake("row_sums")
def _(like: Tensor, *rest: object) -> Tensor:
    return like.new_empty(like.shape)
