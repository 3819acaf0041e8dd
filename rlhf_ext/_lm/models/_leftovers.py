"""Checks that each stored weight found a place in the model that was loaded."""

import re
from collections.abc import Collection
from typing import Any

# Constants that earlier versions of transformers stored with the weights.
_CONSTANT = re.compile(
    r"(^|\.)((attn|attention)\.(bias|causal_mask)|masked_bias|inv_freq|position_ids)$"
)
# Heads whose absence changes no output that is read: those of pretraining, and TRL's critic.
_SPARE_HEADS = ("lm_head", "embed_out", "cls", "multiple_choice_head", "v_head")


def is_in_trunk(model: Any, name: str) -> bool:
    """Whether a weight's name lies in the layers under the model's head.

    A pooler counts as a head, as the classes of one type differ in whether they have it.
    """
    trunk = model.base_model
    top = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
    return top != "pooler" and top in dict(trunk.named_children()) | trunk._parameters


def check_placed(model: Any, unplaced: Collection[str], only_trunk: bool) -> None:
    """Raises if one of the stored weights that were not loaded, `unplaced`, is needed.

    transformers has taken out those that the model's class declares ignorable. `only_trunk` says
    that the caller wants nothing but the layers under the head.
    """
    lost = [
        name
        for name in unplaced
        if not _CONSTANT.search(name)
        and name.partition(".")[0] not in _SPARE_HEADS
        and (is_in_trunk(model, name) or not (only_trunk or ".pooler." in f".{name}"))
    ]
    if lost:
        raise ValueError(no_place(model, lost))


def no_place(model: Any, names: Collection[str]) -> str:
    """The message for stored weights that `model` has no place for."""
    return (
        f"{type(model).__name__} has no place for {len(names)} of its weights, such as {min(names)}"
    )
