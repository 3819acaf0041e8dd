"""Backward passes whose gradients add up over all ranks: by PyTorch's DDP, or its FSDP2."""

import collections
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext._runs._ranks import Ranks
from rlhf_ext._runs._sharding import shard

# Computes one micro-batch's share of the whole batch's loss, and its shares of some metrics.
Pass = Callable[[], tuple[Tensor, Mapping[str, Tensor]]]


class _Trained(nn.Module):
    """The modules to train. DDP and FSDP hook into `forward`, so the loss is computed in it."""

    # Not a ModuleDict, which the FSDP of torch 2.11 refuses.
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class Engine:
    """Runs the passes of a gradient step. All ranks call its methods.

    Args:
        modules: all that has weights to train, by name.
        sharded: use FSDP2, for modules that `shard` has split already. Otherwise DDP.
    """

    def __init__(
        self, modules: Mapping[str, nn.Module], ranks: Ranks, sharded: bool = False
    ) -> None:
        self.module, self._ranks, self._sharded = _Trained(modules), ranks, sharded
        self._run: Any
        self._run = self.module
        if sharded:
            shard(self.module, [], ranks)
            with torch.no_grad():
                self._run(lambda: None)  # FSDP takes the first module that runs for the root.
            self._run.reshard()
        elif ranks.count > 1:
            # This also fixes the buckets. Regrouped after a pass, a resumed run's would round
            # differently.
            self._run = nn.parallel.DistributedDataParallel(
                self.module, broadcast_buffers=False, find_unused_parameters=True
            )

    def backward(self, passes: Sequence[Pass]) -> dict[str, float]:
        """Adds up the gradients and metrics of all ranks' `passes`, listed shortest first."""
        ranks, sums = self._ranks, collections.defaultdict[str, Any](float)

        def run(compute: Pass, weight: int = ranks.count) -> None:
            loss, metrics = self._run(compute)
            (loss * weight).backward()  # DDP and FSDP divide by the number of ranks.
            for name, share in metrics.items() if weight else ():
                sums[name] += share.detach()

        if self._sharded:
            # Every pass is a collective, so a rank with fewer repeats one that counts for nothing.
            spare = max(ranks.gather(len(passes))) - len(passes)
            for compute in passes:
                run(compute)
            for _ in range(spare):
                run(passes[0], weight=0)
        elif ranks.count > 1:
            # The passes that may run out of memory wait for nobody, so that all ranks can stop and
            # save. The all-reduce overlaps the shortest one.
            last, *others = passes if len(passes) > 1 else (self._empty_pass, *passes)
            with ranks.together(), self._run.no_sync():
                for compute in others:
                    run(compute)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
                run(last)
        else:
            for compute in passes:
                run(compute)
        totals = ranks.gather({name: total.item() for name, total in sums.items()})
        names = dict.fromkeys(name for own in totals for name in own)
        return {name: sum(own.get(name, 0.0) for own in totals) for name in names}

    def _empty_pass(self) -> tuple[Tensor, dict[str, Tensor]]:
        """A pass that adds nothing. DDP needs one weight's gradient to start its all-reduce."""
        trained = [weight for weight in self.module.parameters() if weight.requires_grad]
        used = [weight for weight in trained if weight.grad is not None] or trained[-1:]
        return min(used, key=Tensor.numel).flatten()[:0].sum(), {}
