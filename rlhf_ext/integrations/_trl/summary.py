"""The line that tells a user of TRL what the patch served in the first step, and what not."""

from typing import Any

from rlhf_ext.integrations._trl import batches, sampling

SHARING, REWARDS = "trl.shared_prefixes", "trl.reward_models"
LAYER = "trl.ChunkedLogProbFunction"
_PARTS = {
    sampling.COUNTED_AS: "sampling",
    SHARING: "shared prefixes",
    batches.GROUPS: "groups kept together",
    REWARDS: "reward models",
    LAYER: "the output layer",
    "trl._chunked_divergence_loss": "the divergence",
    batches.IDLE_ROWS: "no backward for tied groups",
}
# The setting to change, by a word in the reason that a call was left.
_ADVICE = {"dropout": "disable_dropout=True", "output_router_logits": "router_aux_loss_coef=0"}
Counts = dict[str, dict[str, Any]]


def of_a_step(args: Any, before: Counts, after: Counts) -> str:
    """The line for one step, from the trainer's settings and `call_counts()` before and after."""
    served, costs, nothing = [], [], {"served": 0, "left": {}}
    for name, part in _PARTS.items():
        old: Any = before.get(name, nothing)
        new: Any = after.get(name, nothing)
        served += [part] * (new["served"] > old["served"])
        for reason in (why for why, n in new["left"].items() if n > old["left"].get(why, 0)):
            advice = "".join(f" (set {x})" for word, x in _ADVICE.items() if word in reason)
            costs.append(f"{part}: {reason}{advice}")
    size, group = args.per_device_train_batch_size, getattr(args, "num_generations", 1)
    if size < group:
        costs.append(f"per_device_train_batch_size={size} splits each group of {group}")
    if group > 1 and args.steps_per_generation > args.gradient_accumulation_steps:
        costs.append("steps_per_generation scatters each group over several optimiser steps")
    text = f"served in the first step: {', '.join(served) or 'nothing'}."
    return f"{text} What cost a gain: {'; '.join(costs)}." if costs else text
