"""The logits that `linear_logprobs` computes, for a sampler that must draw from the same ones."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlhf_ext.ops._centring import centred, narrows
from rlhf_ext.ops._products import product_dtype, project, widens_inside


@torch.no_grad()
def logits_function(
    weight: Tensor, bias: Tensor | None, softcap: float | None
) -> Callable[[Tensor], Tensor]:
    """Prepares the weight once, and returns a function from hidden states to their logits.

    They are those of `float32_logits=True`, before any scale or cap. Without a cap they may be off
    by a constant for each position.
    """
    product = product_dtype(weight)
    wide = torch.promote_types(product, torch.float32)
    if softcap is None and narrows(weight, product):
        weight = centred(weight, product, None, False)
    operands = product if widens_inside(weight) else wide
    weight, bias = weight.to(product).to(operands), None if bias is None else bias.to(product)

    def logits_of(hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2).to(product).to(operands)
        logits = rows.new_empty(len(rows), len(weight), dtype=wide)
        project(logits, rows, weight, bias)
        return logits.unflatten(0, hidden.shape[:-1])

    return logits_of
