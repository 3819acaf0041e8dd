"""The output layer in plain PyTorch, from whole logits: the reference for the tiled ways."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext.ops.output_layer._call import Call, Layer
from rlhf_ext.ops.output_layer._products import product_dtype
from rlhf_ext.ops.vocabulary import select, shared


def plain_results(call: Call) -> tuple[Tensor, ...]:
    """The formula's results, by ops that autograd and torch.func can transform."""
    formula = call.formula
    if call.teacher is not None:
        formula = formula.against(_logits(call, call.teacher))
    return formula.plain(_logits(call, call.layer), call.shard)


def _logits(call: Call, layer: Layer) -> Tensor:
    """One layer's logits. The operands are rounded to the product's dtype, as in the tiles."""
    hidden, weight, bias, product, dtype = layer.cast()
    hidden = select(shared(hidden, call.shard), call.formula.mask).to(product)
    hidden, weight = hidden.to(dtype).contiguous(), weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    if product_dtype(hidden) == dtype:
        return F.linear(hidden, weight, bias)
    with torch.autocast(hidden.device.type, enabled=False):
        return F.linear(hidden, weight, bias)
