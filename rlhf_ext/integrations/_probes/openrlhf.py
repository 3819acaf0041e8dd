"""Cases for OpenRLHF."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from rlhf_ext.integrations._probe import Case, logits_and_ids, tokens

_SIZES: tuple[Case, ...] = ({}, {"dp_size": 4, "batch_num_tokens": 99, "global_batch_size": 9})
_BOUNDS = (0.9, 1.2)
_CORRECTIONS: list[dict[str, Any]] = [
    {"is_correction_level": level, "is_correction_mode": mode, "is_correction_threshold": _BOUNDS}
    for level, mode in (("token", "clip"), ("token", "mask"), ("seq", "mask"))
]
_CLIPS = {"clip_eps_low": 0.1, "clip_eps_high": 0.15, "dual_clip": 1.5}
POLICY_OPTIONS = (
    *_CLIPS,
    *_CORRECTIONS[0],
    "is_correction_gating",
    "policy_loss_type",
    "token_level_loss",
)


def policy_losses(module: Any) -> Iterator[Case]:
    choices: list[Case] = [{}, _CLIPS, {"token_level_loss": False}, *_CORRECTIONS]
    for options, kind, sizes in itertools.product(choices, ("ppo", "gspo"), _SIZES):
        batch = tokens(extreme=not options)
        yield {
            "self": module(policy_loss_type=kind, **options),
            "log_probs": batch.new,
            "old_log_probs": batch.old,
            "advantages": batch.a,
            "action_mask": batch.mask,
            "rollout_log_probs": batch.old + 0.4 * batch.b,
            **sizes,
        }


def value_losses(module: Any) -> Iterator[Case]:
    for clip, by_token, sizes in itertools.product((None, 0.5), (True, False), _SIZES):
        batch = tokens()
        tensors = {"values": batch.new, "old_values": batch.old, "returns": batch.a - 2}
        yield {"self": module(clip, by_token), "action_mask": batch.mask} | tensors | sizes


def kls() -> Iterator[Case]:
    for name, batch in itertools.product(("k1", "k2", "k3"), (tokens(), tokens(extreme=True))):
        case = {"log_probs": batch.new, "log_probs_base": batch.old, "kl_estimator": name}
        yield case
        yield case | {"unbiased_gradient": True}
        yield case | {"unbiased_gradient": True, "log_probs_old": batch.old + 2 * batch.a}


def logprobs() -> Iterator[Case]:
    # While these run, OpenRLHF must not find FlashAttention's kernel, which needs a GPU.
    kernel = "flash_attn.ops.triton.cross_entropy"
    found, sys.modules[kernel] = sys.modules.get(kernel), None  # type: ignore[assignment]
    try:
        for (logits, ids), temperature in itertools.product(logits_and_ids(), (1.0, 0.5)):
            yield {"logits": logits, "labels": ids, "temperature": temperature}
    finally:
        del sys.modules[kernel]
        sys.modules.update({kernel: found} if found else {})


def returns() -> Iterator[Case]:
    batch = tokens()
    for gamma, mask in itertools.product((1.0, 0.9), (batch.mask, None)):
        yield {"self": None, "rewards": batch.a, "action_mask": mask, "gamma": gamma}


def advantages() -> Iterator[Case]:
    return (case | {"values": tokens().b, "lambd": 0.8} for case in returns())
