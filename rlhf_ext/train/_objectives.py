"""The policy losses that the `objective` setting chooses from."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from rlhf_ext import cispo_loss, dppo_loss, gspo_loss, ppo_loss, sapo_loss

Loss = Callable[..., tuple[Tensor, dict[str, Tensor]]]


class Objective(NamedTuple):
    """A policy loss, as its paper sets it up."""

    with_clip: Callable[[float, float], Loss]  # Takes the lower range and the upper.
    usual_clip: float
    reduction: str


_TOKENS, _RESPONSES = "token_mean", "seq_mean_token_mean"
OBJECTIVES = {
    "ppo": Objective(lambda low, high: partial(ppo_loss, clip=low, clip_high=high), 0.2, _TOKENS),
    "gspo": Objective(
        lambda low, high: partial(gspo_loss, clip=low, clip_high=high), 4e-4, _RESPONSES
    ),
    "cispo": Objective(lambda _, high: partial(cispo_loss, max_ratio=1 + high), 4.0, _TOKENS),
    "sapo": Objective(lambda *_: sapo_loss, 0.2, _RESPONSES),
    "dppo": Objective(lambda low, high: partial(dppo_loss, clip=low, clip_high=high), 0.2, _TOKENS),
}
