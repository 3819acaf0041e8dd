"""One call of the output layer: its checked arguments, and what it needs of a formula."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import Batch, switch
from rlhf_ext._errors import ArgumentTypeError, ArgumentValueError
from rlhf_ext.ops import vocabulary
from rlhf_ext.ops.output_layer._products import product_dtype
from rlhf_ext.ops.vocabulary import Formula, Gradients, Partial, Shard, is_dtensor

Index = slice | Tensor


class TiledFormula(Formula, Protocol):
    """A formula that can be applied a tile at a time. `axes` is the number of axes of positions."""

    @property
    def mask(self) -> Tensor | None: ...

    @property
    def tanh_scale(self) -> float: ...

    def flattened(self, like: Tensor) -> Any:
        """The same formula on one axis of positions, with a bool mask. `like` is `[..., width]`."""

    def at(self, index: Index, mask: Tensor | None) -> Any:
        """A flattened formula for only those positions, with that mask."""

    def empty(self, like: Tensor) -> Partial:
        """Unwritten results and state, for logits like these."""

    def finished(self, own: Partial, axes: int, shard: Shard | None, size: int) -> Partial:
        """The outcome over all ranks, from that over this rank's `size` ids."""

    def backward_(
        self, logits: Tensor, start: int | None, state: Sequence[Tensor], grads: Gradients
    ) -> Tensor:
        """`backward`, written over `logits`."""

    def active(self, grads: Gradients, axes: int) -> Tensor:
        """Which positions are unmasked, and have a gradient that is not 0."""

    def is_scalar(self, axes: int) -> bool:
        """Whether the results are one number a position."""


class Call(NamedTuple):
    """The checked arguments of a call."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    formula: TiledFormula
    shard: Shard | None
    product: torch.dtype  # That of the product's operands.
    logits: torch.dtype
    may_wait: bool  # Whether the host may read a mask.

    def inputs(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The tensors that may get a gradient."""
        return self.hidden, self.weight, self.bias

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, in the product's dtype."""
        bias = None if self.bias is None else self.bias.to(self.product)
        return self.weight.to(self.product), bias


def check_call(
    batch: Batch,
    inputs: tuple[Tensor, Tensor, Tensor | None],
    formula: TiledFormula,
    sharding: tuple[Any, Any],
    float32_logits: bool,
    allow_sync: bool,
) -> Call:
    """Checks the weight, the bias and the options that every op of the output layer has."""
    hidden, weight, bias = inputs
    shape, width = batch.beside("weight", weight).shape, batch.shape[-1]
    if len(shape) != 2 or shape[0] == 0 or shape[1] != width:
        raise ArgumentValueError(
            f"weight must have shape [vocabulary, {width}] to go with hidden, got {list(shape)}"
        )
    if bias is not None and batch.beside("bias", bias).shape != shape[:1]:
        raise ArgumentValueError(f"bias must have shape [{shape[0]}], got {list(bias.shape)}")
    shard, product = vocabulary.check_shard(*sharding, shape[0]), product_dtype(hidden)
    widened = switch("float32_logits", float32_logits) and product.itemsize < 4
    may_wait = switch("allow_sync", allow_sync) or _backend.on_host(hidden)
    logits = torch.float32 if widened else product
    return Call(hidden, weight, bias, formula, shard, product, logits, may_wait)


def local_inputs(hidden: Any, weight: Any, bias: Any, sharding: tuple[Any, Any]) -> tuple[Any, Any]:
    """Turns DTensors into this rank's tensors, and the sharding that they imply."""
    if not is_dtensor(hidden):
        raise ArgumentTypeError(
            "a DTensor weight or bias beside a plain hidden is a parameter that FSDP has sharded: "
            "call this op inside the sharded module's forward, where it is whole. For tensor "
            "parallelism, pass hidden as a replicated DTensor"
        )
    if not is_dtensor(weight):
        raise ArgumentTypeError("beside a DTensor hidden, weight must be a DTensor too")
    if bias is not None and getattr(bias, "placements", None) != weight.placements:
        raise ArgumentTypeError("beside a DTensor weight, bias must be a DTensor sharded alike")
    weight, sharding = vocabulary.unsharded("weight", weight, 0, sharding)
    bias = None if bias is None else bias.to_local()
    return (vocabulary.replicated("hidden", hidden), weight, bias), sharding
