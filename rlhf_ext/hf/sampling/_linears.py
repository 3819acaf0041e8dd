"""Runs a model's linear layers in the way that is fastest for the few rows of a decoding step."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext import ops
from rlhf_ext.hf._model import Model


class _Forward:
    """Takes the place of a linear layer's `forward`, for one thread.

    Under autocast it casts the weight once, and not at each token. Autocast's own cache would keep
    that copy, which has no gradient, for the training pass that follows.
    """

    def __init__(self, layer: Any, is_transposed: bool) -> None:
        self._layer, self._is_transposed = layer, is_transposed
        self._thread, self._operands = threading.get_ident(), dict[torch.dtype, Any]()

    def __call__(self, inputs: Tensor) -> Tensor:
        if threading.get_ident() != self._thread or type(inputs) is not Tensor:
            return type(self._layer).forward(self._layer, inputs)
        dtype = ops.product_dtype(inputs)
        if dtype not in self._operands:
            own = self._layer.weight, self._layer.bias
            self._operands[dtype] = [x if x is None else x.detach().to(dtype) for x in own]
        weight, bias = self._operands[dtype]
        if inputs.dtype != dtype:
            inputs = inputs.to(dtype)
        if ops.suits_few_rows(inputs, weight):
            return ops.few_rows_linear(inputs, weight, bias, self._is_transposed)
        return nn.functional.linear(inputs, weight.T if self._is_transposed else weight, bias)


@contextlib.contextmanager
def decoding_linears(model: Model) -> Iterator[None]:
    """Replaces the `forward` of the backbone's plain linear layers inside the block."""
    from transformers import Conv1D

    kinds = {nn.Linear.forward: False, Conv1D.forward: True}
    gains = model.device.type == "cpu" or torch.is_autocast_enabled(model.device.type)
    with contextlib.ExitStack() as stack:
        # The user's code may change a weight between two tokens.
        for layer in model.backbone.modules() if gains and not model.foreign else ():
            is_plain = type(layer).forward in kinds and "forward" not in vars(layer)
            if is_plain and type(dict(layer.named_parameters()).get("weight")) is nn.Parameter:
                layer.forward = _Forward(layer, kinds[type(layer).forward])
                stack.callback(delattr, layer, "forward")
        yield
