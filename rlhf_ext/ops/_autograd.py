"""Helpers for the ops' `torch.autograd.Function`s."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def saveable(tensor: Tensor) -> Tensor:
    """Returns `tensor`, or a copy if it was made in inference mode, which autograd cannot save."""
    return tensor.clone() if tensor.is_inference() else tensor


def save(ctx: Any, tensors: tuple[Tensor | None, ...]) -> None:
    """Saves `tensors` for backward, which will get None as the gradient of an unused output."""
    if not torch.compiler.is_compiling():
        for tensor in tensors:
            if tensor is not None and tensor.is_inference():
                tensors = tuple(None if t is None else saveable(t) for t in tensors)
                break
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def plain_gradients(
    plain: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    upstream: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Computes gradients through an op's plain version, so that create_graph=True works."""
    # Aliases stop autograd at the inputs. Otherwise it would go on from one to another (tied
    # embeddings) and run their hooks, and then do both again with what this returns.
    aliases = [None if x is None else x.view_as(x) for x in inputs]
    used = [(y, g) for y, g in zip(plain(*aliases), upstream, strict=True) if g is not None]
    if not used:
        return [None] * len(inputs)
    outputs, factors = zip(*used, strict=True)
    wanted = [x for x in aliases if x is not None and x.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, factors, create_graph=True))
    return [next(found) if x is not None and x.requires_grad else None for x in aliases]
