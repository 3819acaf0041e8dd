"""Each of verl's functions that the patch replaces, with the calls that it is probed on."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from rlhf_ext.integrations._probe import Case, Probe, logits_and_ids, tokens
from rlhf_ext.integrations._verl import advantages, logprobs, losses
from rlhf_ext.integrations._verl.theirs import FUSED, THEIRS, functional

_MODES = ("token-mean", "token-sum", *losses.BY_SEQUENCE)
_COUNTS = {"dp_size": 4, "batch_num_tokens": 99, "global_batch_size": 9, "loss_scale_factor": 16}
_CLIPS = {"clip_ratio": 0.3, "clip_ratio_low": 0.1, "clip_ratio_high": 0.15, "clip_ratio_c": 1.5}
_SETTINGS: Case = _CLIPS | {"tau_pos": 0.7, "tau_neg": 1.3, "global_batch_info": _COUNTS}


@contextlib.contextmanager
def without_flash_attention() -> Iterator[None]:
    """Makes verl use its own code inside the block. FlashAttention's kernel needs a GPU."""
    with contextlib.ExitStack() as stack:
        for module, switch in (
            (functional, "FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE"),
            (sys.modules.get(FUSED), "_FLASH_ATTN_CROSS_ENTROPY_AVAILABLE"),
        ):
            if hasattr(module, switch):
                stack.enter_context(mock.patch.object(module, switch, False))
        yield


def _gae() -> Iterator[Case]:
    for (gamma, lam), size in itertools.product(((1.0, 1.0), (0.9, 0.8)), (1, 1e-4)):
        batch = tokens()
        tensors = {"token_level_rewards": size * batch.a, "values": size * batch.b}
        yield tensors | {"response_mask": batch.mask.long(), "gamma": gamma, "lam": lam}


def _policy_losses() -> Iterator[Case]:
    from verl.workers.config import ActorConfig

    unset: Case = {"clip_ratio": 0.3, "clip_ratio_low": None, "clip_ratio_high": None}
    for mode, settings in itertools.product(_MODES, (Case(), unset, _SETTINGS)):
        batch = tokens(extreme=settings is unset)
        yield {
            "old_log_prob": batch.old,
            "log_prob": batch.new,
            "advantages": batch.a,
            "response_mask": batch.mask,
            "loss_agg_mode": mode,
            "config": ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, **settings),
            "rollout_is_weights": batch.b.exp() if settings is _SETTINGS else None,
        }


def _value_losses() -> Iterator[Case]:
    for mode, counts in itertools.product(_MODES, ({}, _COUNTS)):
        batch = tokens()
        tensors = {"vpreds": batch.new, "returns": batch.a - 2, "values": batch.old}
        options = {"cliprange_value": 0.5, "loss_agg_mode": mode, **counts}
        yield tensors | {"response_mask": batch.mask} | options


def _kls() -> Iterator[Case]:
    names = ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "k1+", "k3+")
    for name, batch in itertools.product(names, (tokens(), tokens(extreme=True))):
        yield {"logprob": batch.new, "ref_logprob": batch.old, "kl_penalty": name}


def _logprobs() -> Iterator[Case]:
    return ({"logits": logits, "labels": ids} for logits, ids in logits_and_ids())


def _groups() -> Iterator[Case]:
    choices: tuple[Case, ...] = ({}, {"epsilon": 0.1}, {"norm_adv_by_std_in_grpo": False})
    for options, size in itertools.product(choices, (1, 1e-6)):
        batch = tokens()
        tensors = {"token_level_rewards": size * batch.a, "response_mask": batch.mask}
        yield tensors | {"index": list("abaabc")} | options


def _corrections() -> Iterator[Case]:
    choices = ("token", "sequence"), (2.0, "0.5_2.0"), (False, True)
    for level, threshold, extreme in itertools.product(*choices):
        batch = tokens(extreme)
        tensors = {"log_ratio": batch.new.detach() - batch.old, "response_mask": batch.mask}
        yield tensors | {"rollout_is": level, "rollout_is_threshold": threshold}


def _fused() -> Iterator[Case]:
    dtypes, shapes = (torch.float32, torch.bfloat16), ((7,), (2, 5))
    for dtype, shape in itertools.product(dtypes, shapes):
        # Whole numbers, so that 16 bits hold each logit exactly.
        hidden, weight = (torch.randint(-1, 2, (*rows, 8)).to(dtype) for rows in (shape, (37,)))
        yield {
            "self": sys.modules[FUSED].FusedLinearForPPO(chunk_size=4),
            "hidden_states": hidden.requires_grad_(),
            "vocab_weights": weight.requires_grad_(),
            "input_ids": torch.randint(37, shape),
            "temperature": 1.0 if len(shape) == 1 else 0.5,
        }


def _probe(ours: Any, cases: Callable[[], Iterator[Case]], **more: Any) -> dict[str, Probe]:
    name = more.pop("name", ours.__name__)
    return {name: Probe(ours, THEIRS.get(name), cases, **more)}


_MEANS = ("masked_sum", "masked_mean")
_POLICY: dict[str, Any] = {"helpers": ("agg_loss", *_MEANS), "options": tuple(_SETTINGS)}
PROBES = {
    **_probe(
        advantages.compute_gae_advantage_return,
        _gae,
        helpers=(*_MEANS, "masked_var", "masked_whiten"),
        masked_by="response_mask",
    ),
    **_probe(losses.compute_policy_loss_vanilla, _policy_losses, **_POLICY),
    **_probe(
        losses.compute_value_loss, _value_losses, helpers=("agg_loss", "clip_by_value", *_MEANS)
    ),
    **_probe(losses.kl_penalty, _kls, helpers=("kl_penalty_forward",)),
    **_probe(logprobs.logprobs_from_logits, _logprobs, helpers=("logprobs_from_logits_v2",)),
    **_probe(losses.compute_policy_loss_gspo, _policy_losses, **_POLICY, optional=True),
    **_probe(losses.compute_policy_loss_cispo, _policy_losses, **_POLICY, optional=True),
    **_probe(losses.compute_policy_loss_sapo, _policy_losses, **_POLICY, optional=True),
    **_probe(losses.compute_policy_loss_dppo_tv, _policy_losses, **_POLICY, optional=True),
    **_probe(losses.compute_policy_loss_dppo_kl, _policy_losses, **_POLICY, optional=True),
    **_probe(advantages.compute_grpo_outcome_advantage, _groups, optional=True),
    **_probe(advantages.compute_rloo_outcome_advantage, _groups, optional=True),
    **_probe(
        advantages.compute_rollout_correction_weights, _corrections, helpers=_MEANS, optional=True
    ),
    **_probe(
        logprobs.fused_forward,
        _fused,
        name="FusedLinearForPPO.forward",
        helpers=(
            "FusedLinearForPPOFunction.forward",
            "FusedLinearForPPOFunction.backward",
            "_fused_linear_for_ppo_fwd",
            "_fused_linear_for_ppo_bwd",
        ),
        options=("chunk_size", "impl_backend"),
        optional=True,
    ),
}
