"""Keeps a group in one micro-batch, and keeps the rows that cannot matter out of backward."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import hf

GROUPS, IDLE_ROWS = "trl.groups_together", "trl.rows_without_gradient"
# GRPO's losses that are a sum over rows, divided by the same number in each micro-batch.
_ADDITIVE = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "vespo", "luspo")


def _why_not_by_rows(trainer: Any) -> str | None:
    """The reason, if there is one, that the loss has a term other than each row's own."""
    for name in ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies"):
        owner = next(kind for kind in type(trainer).__mro__ if name in vars(kind))
        if not owner.__module__.startswith("trl.trainer."):
            return f"{owner.__name__} has its own {name}"
    if getattr(trainer, "aux_loss_enabled", False):
        return "router_aux_loss_coef is not 0"
    if any(getattr(trainer.args, x, 0) for x in ("entropy_coef", "use_adaptive_entropy")):
        return "there is an entropy bonus"
    return None


def why_not_regrouped(trainer: Any) -> str | None:
    """The reason, if there is one, that the loss depends on which rows share a micro-batch."""
    if (kind := getattr(trainer, "loss_type", "grpo")) not in _ADDITIVE:
        return f"the loss {kind} depends on the micro-batches"
    if getattr(trainer, "top_entropy_quantile", 1) < 1:
        return "top_entropy_quantile depends on the micro-batches"
    return _why_not_by_rows(trainer)


def regrouped(batch: dict[str, Any], parts: int, args: Any) -> dict[str, Any]:
    """Orders a batch that TRL is about to cut into equal `parts`. No row changes its step."""
    ids, attended = (
        torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1).cpu()
        for name in ("ids", "mask")
    )
    rows = [row[seen].tolist() for row, seen in zip(ids, attended.bool(), strict=True)]
    size = len(rows) // parts
    # An optimiser step starts only at a multiple of this, also after an epoch's short last step.
    together = size * math.gcd(parts, args.gradient_accumulation_steps)
    order: list[int] = []
    for first in range(0, len(rows), together):
        found = hf.batches_of_rows(rows[first : first + together], size)
        order += (first + row for part in sorted(found, key=len, reverse=True) for row in part)

    def permuted(x: Any) -> Any:
        if isinstance(x, list):
            return [x[row] for row in order]
        return x[order] if isinstance(x, Tensor) and x.dim() else x

    return {name: permuted(x) for name, x in batch.items()}


def idle_rows(trainer: Any, inputs: dict[str, Any]) -> list[bool]:
    """For each row, whether it and all others with its prompt add nothing to the gradient.

    Empty if that cannot be told. A row whose prompt is needed anyway costs little.
    """
    # The passes of a sharded model are collective, and the ranks would make different numbers.
    is_sharded = trainer.is_fsdp_enabled or hf.Model(trainer.model).is_distributed
    if "ref_per_token_logps" in inputs or is_sharded or _why_not_by_rows(trainer):
        return []
    prompts, has_advantage = inputs["prompt_ids"], inputs["advantages"] != 0
    flags = has_advantage.view(len(prompts), -1).any(1, keepdim=True)
    rows = torch.cat([flags.to(prompts), prompts], 1).tolist()
    needed = {tuple(prompt) for flag, *prompt in rows if flag}
    return [tuple(prompt) not in needed for _, *prompt in rows]


def without_idle_gradients(
    run: Callable[..., Any], given: dict[str, Any], idle: list[bool], plain_model: Any
) -> tuple[Any, ...]:
    """TRL's log-probs and entropies, with no graph for the `idle` rows. Its metrics need them.

    `run` takes the arguments `given` by name.
    """
    ids = given["input_ids"]
    order = torch.tensor(idle).argsort(stable=True).to(ids.device)
    active, resting = order.split([idle.count(False), idle.count(True)])

    def of(rows: Tensor) -> dict[str, Any]:
        return given | {name: given[name][rows] for name in ("input_ids", "attention_mask")}

    # With no active row, two tokens give the weights their zero gradient, which DDP waits for.
    two = {"input_ids": ids[:1, -2:], "attention_mask": torch.ones_like(ids[:1, -2:])}
    first = run(**of(active) if len(active) else given | two | {"logits_to_keep": 1})
    with torch.no_grad():  # Outside DDP, whose every call is a collective.
        second = run(**of(resting) | {"model": plain_model})

    def joined(own: Tensor, other: Tensor) -> Tensor:
        if not len(active):
            return other + own[:0].sum()
        return torch.cat([own, other])[order.argsort()]

    return tuple(x if x is None else joined(x, y) for x, y in zip(first, second, strict=True))
