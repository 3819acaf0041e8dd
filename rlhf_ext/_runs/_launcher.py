"""Keeps the saved config of `accelerate launch` from changing a run.

The launcher passes it on in environment variables, which transformers and Accelerate obey.
"""

import contextlib
import os
import re
from collections.abc import Iterator

from torch import distributed

from rlhf_ext._errors import UserValueError

_CONFIG = re.compile(
    "FSDP_|MEGATRON_LM_|PARALLELISM_CONFIG_|ACCELERATE_(MIXED_PRECISION|DYNAMO_|GRADIENT_"
    "|DEEPSPEED_|FP8_|USE_(FSDP|DEEPSPEED|MEGATRON_LM|PARALLELISM_CONFIG))"
)
# With these two, once a process group exists, transformers loads weights in the first rank alone.
_FSDP, _FIRST_RANK_LOADS = "ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"


@contextlib.contextmanager
def without_launcher_config() -> Iterator[None]:
    """Hides the launcher's settings for sharding, precision and compiling inside the block."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if _CONFIG.match(name)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def load_in_all_ranks() -> None:
    """Makes every rank load whole models from now on. Raises if some may be empty already."""
    if all(
        os.environ.get(name, "").lower() in ("true", "1") for name in (_FSDP, _FIRST_RANK_LOADS)
    ):
        if distributed.is_initialized():
            raise UserValueError(
                "fsdp_cpu_ram_efficient_loading must be off in Accelerate's config: it leaves the "
                "models empty in all processes but the first. To shard, set fsdp=True"
            )
        os.environ[_FIRST_RANK_LOADS] = "false"
