"""The policy losses that the `objective` setting chooses from."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from rlhf_ext import cispo_loss, dppo_loss, gspo_loss, ppo_loss, sapo_loss

Loss = Callable[..., tuple[Tensor, dict[str, Tensor]]]


class Objective(NamedTuple):
    """A policy loss, as its paper sets it up."""

    with_clip: Callable[[float], Loss]
    usual_clip: float
    by_response: bool  # A mean over responses of their tokens' means, not a mean over tokens.


OBJECTIVES = {
    "ppo": Objective(lambda clip: functools.partial(ppo_loss, clip=clip), 0.2, False),
    "gspo": Objective(lambda clip: functools.partial(gspo_loss, clip=clip), 4e-4, True),
    "cispo": Objective(lambda clip: functools.partial(cispo_loss, max_ratio=1 + clip), 4.0, False),
    "sapo": Objective(lambda _: sapo_loss, 0.2, True),
    "dppo": Objective(lambda clip: functools.partial(dppo_loss, clip=clip), 0.2, False),
}
