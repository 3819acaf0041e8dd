"""`linear_logprobs` in one product, for calls so small that Python's own time counts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext.ops._layer import Layer, busy
from rlhf_ext.ops._vocabulary import run_kernel


def forward(layer: Layer) -> tuple[Tensor, ...]:
    """The outputs of the compiled `token_logprobs`, and then the logits."""
    logits = F.linear(layer.hidden.contiguous(), layer.weight, layer.bias)
    return *run_kernel(logits, layer.targets, None, True, None, None), logits


def backward(
    layer: Layer,
    saved: Sequence[Tensor],
    logits: Tensor,
    upstream: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The wanted gradients of hidden, weight and bias. `out=` keeps autocast out of them."""
    hidden, weight, gradients = layer.hidden, layer.weight, []
    of_logits = _backend.ops.token_logprobs_backward(
        logits, *layer.targets, None, *saved, *upstream
    )
    keep = busy(layer, upstream).unsqueeze(-1)
    if of_logits.dim() != 2:
        of_logits = of_logits.view(-1, weight.shape[0])
    if wanted[0]:
        of_hidden = torch.mm(of_logits, weight, out=hidden.new_empty(0))
        gradients.append(of_hidden.view_as(hidden).where(keep, 0))
    if wanted[1]:
        states = hidden.where(keep, 0).reshape(-1, weight.shape[1])
        gradients.append(torch.mm(of_logits.T, states, out=weight.new_empty(weight.shape)))
    if wanted[2]:
        gradients.append(of_logits.sum(0, dtype=weight.dtype))
    return gradients
