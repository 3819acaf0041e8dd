"""A vocabulary sharded over the ranks of a process group, as under tensor parallelism."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext._arguments import check_group, whole_number
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._rows import gathered, nan_unless
from rlhf_ext.ops.vocabulary._targets import Targets, check_ids


class Shard(NamedTuple):
    """This rank's slice of the vocabulary: `size` ids from `start`."""

    group: Any
    start: int
    size: int


def check_shard(group: object, start: object, size: int) -> Shard | None:
    """Checks `process_group` and `vocab_start`. Returns None for a whole vocabulary."""
    if group is None:
        if start is not None:
            raise ArgumentValueError(f"vocab_start needs a process_group, got vocab_start={start}")
        return None
    check_group(group)
    if start is None:
        return Shard(group, group.rank() * size, size)  # type: ignore[attr-defined]
    return Shard(group, whole_number("vocab_start", start), size)


def is_dtensor(x: object) -> bool:
    # Importing the class would load much of torch.distributed.
    return type(x) is not Tensor and hasattr(x, "placements")


def are_alike(x: Any, y: Any) -> bool:
    """Whether both are DTensors of one shape, which are sharded in the same way."""
    both = is_dtensor(x) and is_dtensor(y)
    return both and (x.shape, x.device_mesh, x.placements) == (y.shape, y.device_mesh, y.placements)


def replicated(name: str, x: Any) -> Any:
    """The plain tensor in a replicated DTensor. Anything else is returned as it is."""
    if not is_dtensor(x):
        return x
    if not all(placement.is_replicate() for placement in x.placements):
        raise ArgumentValueError(f"a DTensor {name} must be replicated, got {x.placements}")
    return x.to_local()


def unsharded(name: str, x: Any, axis: int, given: tuple[Any, Any]) -> tuple[Tensor, Any]:
    """The local slice of a DTensor, with the `process_group` and `vocab_start` that it implies.

    `axis` is the vocabulary's, and `given` those two arguments as the caller passed them.
    """
    if any(argument is not None for argument in given):
        raise ArgumentValueError(f"a DTensor {name} takes no process_group or vocab_start")
    split = [i for i, placement in enumerate(x.placements) if not placement.is_replicate()]
    if not split:
        return x.to_local(), given
    mesh, placement = x.device_mesh, x.placements[split[0]]
    if len(split) > 1 or type(placement).__name__ != "Shard" or placement.dim % x.dim() != axis:
        raise ArgumentValueError(
            f"a DTensor {name} must be sharded on axis {axis} alone, the vocabulary, over one "
            f"dimension of its mesh, got {x.placements}"
        )
    each = math.ceil(x.shape[axis] / mesh.size(split[0]))  # DTensor splits as torch.chunk does.
    return x.to_local(), (mesh.get_group(split[0]), mesh.get_local_rank(split[0]) * each)


def check_sharded_ids(targets: Targets, rank: int, shard: Shard | None, size: int) -> Tensor:
    """`check_ids` where this rank has `size` ids. It also checks that the slices fit together."""
    if shard is None:
        return check_ids(targets, rank, size)
    bounds = shard.start + size * torch.arange(2, device=targets.tokens.device)
    slices = gathered(bounds, shard.group)
    starts, ends = slices.sort(0).values.unbind(1)
    validity = nan_unless(
        (starts[0] == 0) & (starts[1:] == ends[:-1]).all(),
        lambda: (
            "the ranks' slices must cover the vocabulary once, but they run from and to "
            f"{slices.tolist()}; with uneven slices, pass vocab_start"
        ),
    )
    return validity * check_ids(targets, rank, ends[-1])


def owns(shard: Shard, ids: Tensor) -> Tensor:
    return (ids >= shard.start) & (ids < shard.start + shard.size)


def summed(x: Tensor, shard: Shard | None) -> Tensor:
    """The sum of each rank's own `x`, for use by all ranks alike. It is differentiable."""
    return x if shard is None else _Summed.apply(x, shard)


def shared(x: Tensor, shard: Shard | None) -> Tensor:
    """Marks where `x`, equal on all ranks, meets a rank's own slice: its gradients add up."""
    return x if shard is None else _Shared.apply(x, shard)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shard: Shard) -> Tensor:
        ctx.shard, total = shard, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=shard.group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return shared(upstream, ctx.shard), None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shard: Shard) -> Tensor:
        ctx.shard = shard
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return summed(upstream, ctx.shard), None
