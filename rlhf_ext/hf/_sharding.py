"""Lets each rank run a sharded model on its own, as sampling needs: rows end at different times."""

import contextlib
from collections.abc import Iterator

from torch import nn

from rlhf_ext._torch_private import staying_whole
from rlhf_ext.hf._model import Model


@contextlib.contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Makes the weights that FSDP2 shards whole inside the block. All ranks must enter it."""
    with contextlib.ExitStack() as stack:
        for part in module.modules():
            if hasattr(part, "unshard"):
                stack.enter_context(staying_whole(part))
        yield


def gathers_at_each_pass(model: Model) -> bool:
    """Whether FSDP1 or DeepSpeed's ZeRO-3 shards the model, which makes each pass a collective."""
    return any(hasattr(weight, "ds_process_group") for weight in model.module.parameters()) or any(
        type(part).__name__ == "FullyShardedDataParallel" for part in model.parts
    )
