"""`linear_logprobs` under a support, from only the rows of the weight that the ids name."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import result_dtype
from rlhf_ext.ops._layer import Layer
from rlhf_ext.ops._shards import check_sharded_ids
from rlhf_ext.ops._targets import PADDING, named_ids

_NAMED_ONLY = -1  # As a `start`: column i of the logits is a position's i-th id.


def _inputs(layer: Layer) -> tuple[Tensor, Tensor]:
    """The hidden states as a matrix, and the ids as rows of this rank's weight."""
    ids = named_ids(layer.targets, 2)
    hidden = layer.hidden.to(layer.product).reshape(-1, layer.hidden.shape[-1])
    return hidden, ids if layer.shard is None else ids - layer.shard.start


def _operands(layer: Layer, ids: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """The weight and the bias in the product's dtype, and `ids` as their rows.

    Where that takes a cast and the ids are few, it gathers their rows first.
    """
    weight, bias = layer.weight, layer.bias
    if weight.dtype == layer.product or not 0 < ids.numel() < len(weight):
        return *layer.operands(), ids
    rows = ids.clamp(0, len(weight) - 1).flatten()
    named = layer._replace(weight=weight[rows], bias=None if bias is None else bias[rows])
    places = torch.arange(len(rows), device=ids.device).where(rows == ids.flatten(), PADDING)
    return *named.operands(), places.view(ids.shape)


def forward(layer: Layer) -> tuple[Tensor, ...]:
    """The outputs of the compiled `token_logprobs`, with no entropy."""
    validity = check_sharded_ids(layer.targets, 2, layer.shard, len(layer.weight))
    hidden, ids = _inputs(layer)
    logits = _backend.ops.row_dots(hidden, *_operands(layer, ids), layer.logits != layer.product)
    if layer.shard is not None:
        dist.all_reduce(logits, group=layer.shard.group)
    logits *= validity.unsqueeze(1)
    return _backend.ops.token_logprobs(logits, *layer.targets, _NAMED_ONLY, False, None, None)


def backward(
    layer: Layer, saved: Sequence[Tensor], of_logprobs: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The wanted gradients of hidden, weight and bias."""
    (hidden, ids), add_up = _inputs(layer), _backend.ops.row_sums
    count, each = ids.shape
    of_logits = _backend.ops.token_logprobs_backward(
        saved[1], *layer.targets, _NAMED_ONLY, *saved, of_logprobs, None
    ).view(-1)
    gradients: list[Tensor | None] = [None] * 3
    if wanted[0]:
        offsets = each * torch.arange(count + 1, device=ids.device)
        like = layer.hidden.new_empty(()).expand(hidden.shape)
        weight, _, rows = _operands(layer, ids)
        gradients[0] = add_up(like, weight, of_logits, rows, offsets)
    if wanted[1] or wanted[2]:
        # Sorted by id, the entries are the same sparse matrix transposed.
        rows, order = ids.reshape(-1).sort(stable=True)
        offsets = torch.searchsorted(rows, torch.arange(len(layer.weight) + 1, device=ids.device))
        transposed = of_logits[order], order // max(each, 1), offsets
        if wanted[1]:
            gradients[1] = add_up(layer.weight, hidden, *transposed)
        if wanted[2] and layer.bias is not None:
            gradients[2] = add_up(layer.bias[:, None], hidden.new_ones(count, 1), *transposed)[:, 0]
    return gradients


@_backend.fake("row_dots")
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, wide: bool) -> Tensor:
    dtype = result_dtype(hidden, weight, bias) if wide else hidden.dtype
    return hidden.new_empty(ids.shape, dtype=dtype)


@_backend.fake("row_sums")
def _(like: Tensor, *rest: object) -> Tensor:
    return like.new_empty(like.shape)
