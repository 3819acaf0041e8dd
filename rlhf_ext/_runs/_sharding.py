"""Weights that FSDP2 shards over the ranks. On whole weights, these functions change nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext._runs._ranks import Ranks
from rlhf_ext._torch_private import release_at_exit


def shard(module: nn.Module, layers: Sequence[nn.Module], ranks: Ranks) -> None:
    """Shards `module` in place. Each of its `layers` is whole only while it runs."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(ranks.group, ranks.device.type)
    release_at_exit(mesh)
    for layer in reversed(layers):  # Inner ones first.
        fully_shard(layer, mesh=mesh)
    # The output layer's weight is used after the model's forward, by `linear_logprobs`.
    fully_shard(module, mesh=mesh, reshard_after_forward=False)


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Tensor:
    """The tensor that the ranks' shards make up. All ranks call it."""
    return tensor.full_tensor() if _is_sharded(tensor) else tensor


@torch.no_grad()
def collected(tensors: Mapping[str, Tensor], ranks: Ranks) -> dict[str, Tensor]:
    """Collects sharded tensors in the first rank's host memory, for saving. Ties are kept."""
    found: dict[int, Tensor] = {}
    for tensor in tensors.values():
        if id(tensor) not in found and _is_sharded(tensor):
            full = whole(tensor)
            found[id(tensor)] = full.cpu() if ranks.is_main else tensor
    return {name: found.get(id(tensor), tensor) for name, tensor in tensors.items()}


def laid_out_as(weight: Any, values: Tensor) -> Tensor:
    """A copy of the whole tensor `values`, with the dtype, device and sharding of `weight`."""
    if _is_sharded(weight):
        from torch.distributed.tensor import distribute_tensor

        layout = weight.device_mesh, weight.placements
        values = distribute_tensor(values.to(weight.device), *layout, src_data_rank=None)
    return values.to(weight.device, weight.dtype, copy=True)
