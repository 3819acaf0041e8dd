"""How a model's forward pass is run: precision, attention kernel and gradient checkpointing."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlhf_ext._errors import UserValueError
from rlhf_ext.hf import Model, without_cudnn_attention


def layers_of(model: Any, setting: str = "gradient_checkpointing") -> list[nn.Module]:
    """The model's repeated layers, which `setting` needs."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    if not layers:
        raise UserValueError(f"{setting} must be off, as {type(model).__name__} marks no layers")
    return layers


@contextlib.contextmanager
def recomputing(model: Any, on: bool) -> Iterator[None]:
    """Turns on gradient checkpointing inside the block, if `on`.

    The checkpointing of transformers works only with dropout on.
    """
    with contextlib.ExitStack() as stack:
        layers = layers_of(model) if on and torch.is_grad_enabled() else []
        wrapped: Any = layers and Model(model)
        for layer in layers:
            if "forward" in vars(layer):  # Accelerate's hooks set it on the instance.
                stack.callback(setattr, layer, "forward", layer.forward)
            else:
                stack.callback(delattr, layer, "forward")
            # Backward runs the layer again, outside the caller's conditions.
            forward = wrapped.conditions()(layer.forward)
            layer.forward = functools.partial(checkpoint, forward, use_reentrant=False)
        yield


@contextlib.contextmanager
def running(model: Any, bf16: bool, recompute: bool = False) -> Iterator[None]:
    """Sets precision, attention and checkpointing for a forward pass.

    Every forward pass runs inside it. Dropout is off, and an enclosing autocast stays on.
    """
    precision = (
        torch.autocast(model.device.type, torch.bfloat16) if bf16 else contextlib.nullcontext()
    )
    with precision, without_cudnn_attention(), recomputing(model.eval(), recompute):
        yield
