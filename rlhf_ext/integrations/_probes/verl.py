"""Cases for verl."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from unittest import mock

import torch

from rlhf_ext.integrations._probe import Case, logits_and_ids, tokens
from rlhf_ext.integrations._verl.theirs import FUNCTIONAL, FUSED

MODES = (
    "token-mean",
    "token-sum",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
    "seq-mean-token-mean",
)
_COUNTS = {"dp_size": 4, "batch_num_tokens": 99, "global_batch_size": 9, "loss_scale_factor": 16}
_CLIPS = {"clip_ratio": 0.3, "clip_ratio_low": 0.1, "clip_ratio_high": 0.15, "clip_ratio_c": 1.5}
SETTINGS: Case = _CLIPS | {"tau_pos": 0.7, "tau_neg": 1.3, "global_batch_info": _COUNTS}


@contextlib.contextmanager
def without_flash_attention() -> Iterator[None]:
    """Makes verl use its own code inside the block. FlashAttention's kernel needs a GPU."""
    with contextlib.ExitStack() as stack:
        for module, switch in (
            (sys.modules[FUNCTIONAL], "FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE"),
            (sys.modules.get(FUSED), "_FLASH_ATTN_CROSS_ENTROPY_AVAILABLE"),
        ):
            if hasattr(module, switch):
                stack.enter_context(mock.patch.object(module, switch, False))
        yield


def gae() -> Iterator[Case]:
    for (gamma, lam), size in itertools.product(((1.0, 1.0), (0.9, 0.8)), (1, 1e-4)):
        batch = tokens()
        tensors = {"token_level_rewards": size * batch.a, "values": size * batch.b}
        yield tensors | {"response_mask": batch.mask.long(), "gamma": gamma, "lam": lam}


def policy_losses() -> Iterator[Case]:
    from verl.workers.config import ActorConfig

    unset: Case = {"clip_ratio": 0.3, "clip_ratio_low": None, "clip_ratio_high": None}
    for mode, settings in itertools.product(MODES, (Case(), unset, SETTINGS)):
        batch = tokens(extreme=settings is unset)
        yield {
            "old_log_prob": batch.old,
            "log_prob": batch.new,
            "advantages": batch.a,
            "response_mask": batch.mask,
            "loss_agg_mode": mode,
            "config": ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, **settings),
            "rollout_is_weights": batch.b.exp() if settings is SETTINGS else None,
        }


def value_losses() -> Iterator[Case]:
    for mode, counts in itertools.product(MODES, ({}, _COUNTS)):
        batch = tokens()
        tensors = {"vpreds": batch.new, "returns": batch.a - 2, "values": batch.old}
        options = {"cliprange_value": 0.5, "loss_agg_mode": mode, **counts}
        yield tensors | {"response_mask": batch.mask} | options


def kls() -> Iterator[Case]:
    names = ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "k1+", "k3+")
    for name, batch in itertools.product(names, (tokens(), tokens(extreme=True))):
        yield {"logprob": batch.new, "ref_logprob": batch.old, "kl_penalty": name}


def logprobs() -> Iterator[Case]:
    return ({"logits": logits, "labels": ids} for logits, ids in logits_and_ids())


def groups() -> Iterator[Case]:
    choices: tuple[Case, ...] = ({}, {"epsilon": 0.1}, {"norm_adv_by_std_in_grpo": False})
    for options, size in itertools.product(choices, (1, 1e-6)):
        batch = tokens()
        tensors = {"token_level_rewards": size * batch.a, "response_mask": batch.mask}
        yield tensors | {"index": list("abaabc")} | options


def corrections() -> Iterator[Case]:
    choices = ("token", "sequence"), (2.0, "0.5_2.0"), (False, True)
    for level, threshold, extreme in itertools.product(*choices):
        batch = tokens(extreme)
        tensors = {"log_ratio": batch.new.detach() - batch.old, "response_mask": batch.mask}
        yield tensors | {"rollout_is": level, "rollout_is_threshold": threshold}


def fused() -> Iterator[Case]:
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
