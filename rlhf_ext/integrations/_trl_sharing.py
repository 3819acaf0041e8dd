"""Shared prefixes in TRL's GRPO, RLOO and DPO, around the methods that run their models."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

from rlhf_ext import hf
from rlhf_ext.integrations._counts import count

METHODS = (
    "trl.trainer.grpo_trainer:GRPOTrainer._get_per_token_logps_and_entropies",
    "trl.trainer.rloo_trainer:RLOOTrainer._get_per_token_logps_and_entropies",
    "trl.trainer.dpo_trainer:DPOTrainer._compute_loss",
    "trl.trainer.dpo_trainer:DPOTrainer.compute_ref_log_probs",
)
COUNTED_AS = "trl.shared_prefixes"
_report = functools.partial(count, COUNTED_AS)


def with_sharing(method: Callable[..., Any], devices: Collection[str]) -> Callable[..., Any]:
    """Wraps a trainer's method, so that the policy and the reference compute each prefix once."""

    @functools.wraps(method)
    def shared(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        accelerator = trainer.accelerator
        parallel = getattr(accelerator, "parallelism_config", None)
        with contextlib.ExitStack() as stack:
            if accelerator.device.type not in devices:
                _report(f"{accelerator.device.type} is not among the devices of patch()")
            elif any(getattr(parallel, f"{kind}_enabled", False) for kind in ("cp", "sp")):
                _report("the rows are split over the ranks")
            else:
                for model in {trainer.model, trainer.ref_model} - {None}:
                    stack.enter_context(hf.sharing(model, _report))
            return method(trainer, *args, **kwargs)

    return shared
