"""verl's advantages, losses, KL and log-probs, under its names and signatures.

Select the policy loss alone with `actor_rollout_ref.actor.policy_loss.loss_mode=rlhf_ext`, or swap
in all with `patch()` or `RLHF_EXT_PATCH=1`. Results at masked positions are 0.
"""

import sys

from _rlhf_ext_hooks import asked_for, inherited
from rlhf_ext.integrations import _ray
from rlhf_ext.integrations._patch import Patch
from rlhf_ext.integrations._probes.verl import without_flash_attention
from rlhf_ext.integrations._verl.advantages import compute_gae_advantage_return
from rlhf_ext.integrations._verl.logprobs import logprobs_from_logits
from rlhf_ext.integrations._verl.losses import (
    compute_policy_loss_vanilla,
    compute_value_loss,
    kl_penalty,
)
from rlhf_ext.integrations._verl.theirs import ALGORITHMS, HOST

__all__ = [
    "compute_gae_advantage_return",
    "compute_policy_loss_vanilla",
    "compute_value_loss",
    "kl_penalty",
    "logprobs_from_logits",
    "patch",
    "unpatch",
]

with without_flash_attention():
    HOST.verify()

_algorithms = sys.modules[ALGORITHMS]
_PATCH = Patch(HOST, [_algorithms.ADV_ESTIMATOR_REGISTRY, _algorithms.POLICY_LOSS_REGISTRY])


def patch() -> None:
    """Swaps our functions into verl, here and in the workers of any later Ray job."""
    if _PATCH.applied:
        return
    _PATCH.apply()
    _ray.carry("verl")
    if not inherited("verl"):
        _PATCH.announce()


def unpatch() -> None:
    """Gives verl its own functions back. Workers that are already running keep ours."""
    _PATCH.undo()
    _ray.drop("verl")


_algorithms.register_policy_loss("rlhf_ext")(compute_policy_loss_vanilla)
if asked_for("verl"):
    patch()
