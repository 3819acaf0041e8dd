"""One call of `linear_logprobs`, as its methods see it."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext.ops._shards import Shard
from rlhf_ext.ops._targets import PADDING, Targets


class Method(enum.IntEnum):
    """How a call is computed, and what its forward keeps for backward."""

    RECOMPUTE = 0  # Nothing: backward computes the logits again. Four products in all.
    KEEP_LOGITS = 1  # All the logits, which are few. Three products.
    KEEP_SLOPES = 2  # Each log-prob's gradient to `hidden`, the only one wanted. Two products.
    NAMED_ROWS = 3  # Nothing: a support needs only the rows of the weight that it names.
    AT_ONCE = 4  # As KEEP_LOGITS, where nothing is to be dropped, cast, split or merged.


class Layer(NamedTuple):
    """The checked arguments of a call."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Targets  # On one axis of positions, for every method but AT_ONCE.
    shard: Shard | None
    several: bool  # Whether the tokens have an axis of their own.
    product: torch.dtype  # That of the product's operands.
    logits: torch.dtype
    may_wait: bool  # Whether the host may read a mask.

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, in the product's dtype."""
        bias = None if self.bias is None else self.bias.to(self.product)
        return self.weight.to(self.product), bias

    def flat(self) -> tuple[Any, ...]:
        """The same as arguments of an op, which are those of FLAT_LAYER."""
        shard = (None, 0) if self.shard is None else (self.shard.group.group_name, self.shard.start)
        return *self[:3], *self.targets, *shard, *self[5:]


def busy(layer: Layer, upstream: Sequence[Tensor | None]) -> Tensor:
    """Which positions are unmasked, and have an upstream gradient that is not 0."""
    (of_logprobs, of_entropy), mask = upstream, layer.targets.mask
    flags = [x.bool() for x in (of_logprobs, of_entropy) if x is not None]
    if of_logprobs is not None and layer.several:
        flags[0] = (flags[0] & (layer.targets.tokens != PADDING)).any(-1)
    either = flags[0] if len(flags) == 1 else flags[0] | flags[1]
    return either if mask is None else either & mask.bool()


FLAT_LAYER = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor tokens, Tensor? support, Tensor? mask, "
    "float scale, float steepness, str? group, int start, bool several, "
    "ScalarType product, ScalarType logits, bool may_wait"
)


def layer_from(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Undoes `Layer.flat` on an op's first arguments. Returns the layer, and then the others."""
    hidden, weight, bias, *targets, name, start = arguments[:10]
    shard = None
    if name is not None:
        group = torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]
        shard = Shard(group, start, len(weight))
    layer = Layer(hidden, weight, bias, Targets(*targets), shard, *arguments[10:14])
    return layer, *arguments[14:]
