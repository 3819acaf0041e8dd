"""One call of the output layer: its checked arguments, and what it needs of a formula."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import Batch, switch, whole_number
from rlhf_ext._errors import ArgumentTypeError, ArgumentValueError
from rlhf_ext.ops import vocabulary
from rlhf_ext.ops.output_layer._products import product_dtype
from rlhf_ext.ops.vocabulary import Formula, Gradients, Partial, Shard, is_dtensor

Index = slice | Tensor
# The least default of `keep_bytes`. Logits this small are not worth a thought.
LEAST_KEPT = 1 << 20


class TiledFormula(Formula, Protocol):
    """A formula that can be applied a tile at a time. `axes` is the number of axes of positions.

    One for a call with a teacher also has `against(teacher_logits)` and `teacher_tanh_scale`.
    """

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

    def backward_(
        self, logits: Tensor, start: int | None, state: Sequence[Tensor], grads: Gradients
    ) -> Tensor:
        """`backward`, written over `logits`."""

    def active(self, grads: Gradients) -> Tensor:
        """Which of the flattened positions are unmasked, and have a gradient that is not 0."""

    def is_scalar(self, axes: int) -> bool:
        """Whether the results are one number a position."""


class Layer(NamedTuple):
    """A model's output layer, with its input."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    product: torch.dtype  # That of the product's operands.
    logits: torch.dtype

    def inputs(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The tensors that may get a gradient."""
        return self.hidden, self.weight, self.bias

    def is_trained(self) -> bool:
        hidden, weight, bias = self.hidden, self.weight, self.bias
        return (
            hidden.requires_grad
            or weight.requires_grad
            or (bias is not None and bias.requires_grad)
        )

    def positions(self) -> int:
        return self.hidden.numel() // self.hidden.shape[-1]

    def flattened(self) -> "Layer":
        """The same, with the hidden states as a matrix. That may copy them."""
        return self._replace(hidden=self.hidden.reshape(-1, self.hidden.shape[-1]))

    def cast(self) -> "Layer":
        """The same, with the weight and the bias in the product's dtype."""
        bias = None if self.bias is None else self.bias.to(self.product)
        return Layer(self.hidden, self.weight.to(self.product), bias, self.product, self.logits)


class Call(NamedTuple):
    """The checked arguments of a call."""

    layer: Layer
    teacher: Layer | None  # A second layer, whose logits the formula reads too. It is detached.
    formula: Any  # A TiledFormula.
    shard: Shard | None
    may_wait: bool  # Whether the host may read a mask.
    keep_bytes: int

    def layers(self) -> tuple[Layer, ...]:
        return (self.layer,) if self.teacher is None else (self.layer, self.teacher)

    def inputs(self) -> tuple[Tensor | None, ...]:
        """The student's hidden, weight and bias, then any teacher's. `layers_from` undoes this."""
        inputs = self.layer.inputs()
        return inputs if self.teacher is None else (*inputs, *self.teacher.inputs())

    def no_logits(self, count: int) -> Tensor:
        """The logits of `count` positions for no ids, in the dtype that the formula computes in."""
        wide = any(layer.logits == torch.float64 for layer in self.layers())
        dtype = torch.float64 if wide else torch.float32
        return self.layer.hidden.new_empty((count, 0), dtype=dtype)


def shaped(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`x.view(shape).to(dtype)`, without the microseconds of a step that changes nothing."""
    if x.shape != shape:
        x = x.view(tuple(shape))
    return x if x.dtype == dtype else x.to(dtype)


def layers_from(tensors: Sequence[Any], dtypes: Sequence[Any]) -> tuple[Layer, Layer | None, Any]:
    """Rebuilds the student and any teacher from the first `tensors`, and also returns the rest.

    `dtypes` has a pair for each layer: the product's dtype, and the logits'.
    """
    layer = Layer(*tensors[:3], *dtypes[0])
    if len(dtypes) == 1:
        return layer, None, tensors[3:]
    return layer, Layer(*tensors[3:6], *dtypes[1]), tensors[6:]


def check_layer(
    batch: Batch, inputs: Sequence[Any], float32_logits: bool, prefix: str = ""
) -> Layer:
    """Checks a weight and a bias against the `batch` of their hidden states."""
    hidden, weight, bias = inputs
    shape, width = batch.beside(prefix + "weight", weight).shape, batch.shape[-1]
    if len(shape) != 2 or shape[0] == 0 or shape[1] != width:
        raise ArgumentValueError(
            f"{prefix}weight must have shape [vocabulary, {width}] to go with {prefix}hidden, got "
            f"{list(shape)}"
        )
    if bias is not None and batch.beside(prefix + "bias", bias).shape != shape[:1]:
        raise ArgumentValueError(
            f"{prefix}bias must have shape [{shape[0]}], got {list(bias.shape)}"
        )
    product = product_dtype(hidden)
    widened = switch("float32_logits", float32_logits) and product.itemsize < 4
    return Layer(hidden, weight, bias, product, torch.float32 if widened else product)


def check_call(
    layer: Layer,
    formula: TiledFormula,
    sharding: tuple[Any, Any],
    allow_sync: bool,
    keep_bytes: int | None,
) -> Call:
    """Checks the options that every op of the output layer has."""
    weight = layer.weight
    shard = vocabulary.check_shard(*sharding, weight.shape[0])
    may_wait = switch("allow_sync", allow_sync) or _backend.on_host(weight)
    if keep_bytes is None:
        # Adam keeps more than this. It is the same number of positions on every rank.
        keep_bytes = 2 * weight.numel() * weight.dtype.itemsize
        if shard is None and not torch.compiler.is_compiling():
            keep_bytes = max(keep_bytes, LEAST_KEPT)
    elif (keep_bytes := whole_number("keep_bytes", keep_bytes)) and shard is not None:
        keep_bytes = _agreed(keep_bytes, weight, shard)
    return Call(layer, None, formula, shard, may_wait, keep_bytes)


def _agreed(keep_bytes: int, weight: Tensor, shard: Shard) -> int:
    """This rank's bytes for as many positions as fit on the rank with the largest slice."""
    if not _backend.has_values(weight):
        return 0  # A trace keeps nothing.
    largest = weight.new_full((), shard.size, dtype=torch.int64)
    dist.all_reduce(largest, dist.ReduceOp.MAX, shard.group)
    return keep_bytes // int(largest) * shard.size


def local_inputs(
    inputs: Sequence[Any], sharding: tuple[Any, Any], prefix: str = ""
) -> tuple[Any, Any]:
    """Turns DTensors into this rank's tensors, and the sharding that they imply."""
    hidden, weight, bias = inputs
    h, w, b = (prefix + name for name in ("hidden", "weight", "bias"))
    if not is_dtensor(hidden):
        raise ArgumentTypeError(
            f"a DTensor {w} or {b} beside a plain {h} is a parameter that FSDP has sharded: "
            "call this op inside the sharded module's forward, where it is whole. For tensor "
            f"parallelism, pass {h} as a replicated DTensor"
        )
    if not is_dtensor(weight):
        raise ArgumentTypeError(f"beside a DTensor {h}, {w} must be a DTensor too")
    if bias is not None and getattr(bias, "placements", None) != weight.placements:
        raise ArgumentTypeError(f"beside a DTensor {w}, {b} must be a DTensor sharded alike")
    weight, sharding = vocabulary.unsharded(w, weight, 0, sharding)
    bias = None if bias is None else bias.to_local()
    return (vocabulary.replicated(h, hidden), weight, bias), sharding
