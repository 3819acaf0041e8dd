"""verl's advantages, losses, KL and log-probs, under its names and signatures.

Select the policy loss alone with `actor_rollout_ref.actor.policy_loss.loss_mode=rlhf_ext`, or swap
in all five with `patch()` or `RLHF_EXT_PATCH=1`. Results at masked positions are 0.
"""

import importlib
import os
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from _rlhf_ext_hooks import asked_for, inherited
from rlhf_ext.integrations import _ray
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._patch import Patch, announce
from rlhf_ext.integrations._responses import looped_gae, sequences, undivided
from rlhf_ext.integrations._serving import (
    or_host,
    require,
    require_flags,
    require_plain,
    require_tokens,
    require_wide,
    softmax_dtype,
)

__all__ = [
    "compute_gae_advantage_return",
    "compute_policy_loss_vanilla",
    "compute_value_loss",
    "kl_penalty",
    "logprobs_from_logits",
    "patch",
    "unpatch",
]

_HOST = Host("verl", "verl", "0.9.1")
_ALGORITHMS, _FUNCTIONAL = "verl.trainer.ppo.core_algos", "verl.utils.torch_functional"
_THEIRS = _HOST.load(
    {
        f"{_ALGORITHMS}:compute_gae_advantage_return": "c52cc8d3",
        f"{_ALGORITHMS}:compute_policy_loss_vanilla": "109e4462",
        f"{_ALGORITHMS}:compute_value_loss": "7baa1869",
        f"{_ALGORITHMS}:agg_loss": "ed34ebc9",
        f"{_ALGORITHMS}:kl_penalty": "1c534fc7",
        f"{_ALGORITHMS}:kl_penalty_forward": "26753fcc",
        f"{_FUNCTIONAL}:logprobs_from_logits": "24c74fca",
        f"{_FUNCTIONAL}:logprobs_from_logits_v2": "6de43bc2",
        f"{_FUNCTIONAL}:logprobs_from_logits_flash_attn": "48203bb7",
        f"{_FUNCTIONAL}:clip_by_value": "66a3bd31",
        f"{_FUNCTIONAL}:masked_sum": "5844cc93",
        f"{_FUNCTIONAL}:masked_mean": "77c2b6dd",
        f"{_FUNCTIONAL}:masked_var": "9542bef8",
        f"{_FUNCTIONAL}:masked_whiten": "b9f6543e",
    }
)
_algorithms, _functional = map(importlib.import_module, (_ALGORITHMS, _FUNCTIONAL))

_BY_SEQUENCE = ("seq-mean-token-sum", "seq-mean-token-sum-norm", "seq-mean-token-mean")
_ESTIMATORS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}


@or_host(_THEIRS["compute_gae_advantage_return"])
def compute_gae_advantage_return(
    token_level_rewards: Tensor, values: Tensor, response_mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Computes GAE. Returns the whitened advantages, and the returns."""
    with torch.no_grad():
        require_plain(token_level_rewards, values, response_mask)
    require_flags(response_mask)
    require(response_mask.dtype != torch.float64)
    keep = response_mask.bool()
    require(keep.count_nonzero() > 1)  # verl raises.
    if response_mask.dtype == torch.float32 and values.element_size() == 2:
        values = values.float()  # verl's product with such a mask widens them.
    advantages, returns = looped_gae(token_level_rewards, values, keep, gamma, lam)
    return rlhf_ext.whiten(advantages, keep), returns


def _divide(
    total: Tensor,
    mask: Tensor,
    tokens: Tensor,
    mode: str,
    dp_size: int = 1,
    batch_num_tokens: int | None = None,
    global_batch_size: int | None = None,
    loss_scale_factor: int | None = None,
) -> Tensor:
    """Divides the sum of the tokens' losses, or of the rows' means, as `agg_loss` does."""
    require(mode in ("token-sum", "token-mean", *_BY_SEQUENCE))
    if mode != "token-sum":
        count: Any = batch_num_tokens if mode == "token-mean" else global_batch_size
        if count is None:
            require(dp_size <= 1)  # verl raises.
            count = tokens if mode == "token-mean" else sequences(mask)
        if mode == "seq-mean-token-sum-norm":
            count = count * (mask.shape[-1] if loss_scale_factor is None else loss_scale_factor)
        total = total / count
    return total if dp_size == 1 else total * dp_size


@or_host(_THEIRS["compute_policy_loss_vanilla"])
def compute_policy_loss_vanilla(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
) -> tuple[Tensor, dict[str, Any]]:
    """The dual-clipped PPO loss, and verl's three metrics of it."""
    require(config is not None and not isinstance(config, _algorithms.AlgoConfig))
    require_plain(log_prob, old_log_prob, advantages, response_mask, rollout_is_weights)
    require_wide(log_prob, old_log_prob)
    require_flags(response_mask)
    # The ops would take `[rows]` as one number a row, where verl broadcasts it along time.
    require(all(x is None or x.dim() == log_prob.dim() for x in (advantages, rollout_is_weights)))
    low, high = (
        config.clip_ratio if own is None else own
        for own in (config.clip_ratio_low, config.clip_ratio_high)
    )
    dual_clip = config.get("clip_ratio_c", 3.0)
    require(dual_clip is not None)
    total, stats = rlhf_ext.ppo_loss(
        log_prob,
        old_log_prob,
        advantages,
        response_mask,
        clip=low,
        clip_high=high,
        dual_clip=dual_clip,
        weights=rollout_is_weights,
        **undivided(loss_agg_mode == "seq-mean-token-mean"),
    )
    loss = _divide(total, response_mask, stats["tokens"], loss_agg_mode, **config.global_batch_info)
    # Together, so that a GPU is waited for once.
    clipped, log_ratio, capped = torch.stack(
        [stats["clip_fraction"], stats["mean_log_ratio"], stats["dual_clip_fraction"]]
    ).tolist()
    return loss, {
        "actor/pg_clipfrac": clipped,
        "actor/ppo_kl": -log_ratio,
        "actor/pg_clipfrac_lower": capped,
    }


@or_host(_THEIRS["compute_value_loss"])
def compute_value_loss(
    vpreds: Tensor,
    returns: Tensor,
    values: Tensor,
    response_mask: Tensor,
    cliprange_value: float,
    loss_agg_mode: str = "token-mean",
    dp_size: int = 1,
    batch_num_tokens: int | None = None,
    global_batch_size: int | None = None,
    loss_scale_factor: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The clipped value loss, and the share of tokens clipped."""
    require_plain(vpreds, returns, values, response_mask)
    require_wide(values)
    require_wide(vpreds, returns)
    require_flags(response_mask)
    require(cliprange_value > 0)  # At 0 every token is on the edge, where verl splits the gradient.
    total, stats = rlhf_ext.value_loss(
        vpreds,
        values,
        returns,
        response_mask,
        clip=cliprange_value,
        **undivided(loss_agg_mode == "seq-mean-token-mean"),
    )
    counts = (dp_size, batch_num_tokens, global_batch_size, loss_scale_factor)
    loss = _divide(total, response_mask, stats["tokens"], loss_agg_mode, *counts)
    return loss, stats["clip_fraction"]


@or_host(_THEIRS["kl_penalty"])
def kl_penalty(logprob: Tensor, ref_logprob: Tensor, kl_penalty: str) -> Tensor:
    """Estimates the KL per token. A name that ends in "+" takes the gradient of k2."""
    require_plain(logprob, ref_logprob)
    require_wide(logprob, ref_logprob)
    name = kl_penalty.removesuffix("+")
    estimator, gradient = _ESTIMATORS.get(name, name), None if name == kl_penalty else "k2"
    require(estimator != "k1" or gradient)  # Plain k1 is one subtraction: verl is as fast.
    # verl also limits the log-ratio to 20, where k3 is past this limit on either side.
    clamp = 10.0 if estimator == "k3" else None
    return rlhf_ext.masked_kl(
        logprob, ref_logprob, estimator=estimator, gradient=gradient, clamp=clamp, reduction="none"
    )


@or_host(_THEIRS["logprobs_from_logits"])
def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """Computes the log-probs of `labels`.

    It behaves like FlashAttention's kernel where verl would use that, and else like `log_softmax`.
    """
    require_tokens(logits, labels)
    flash = _functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE
    if not flash or os.environ.get("VERL_DISABLE_FLASH_ATTN_CE") == "1":
        return rlhf_ext.token_logprobs(logits, labels).to(softmax_dtype(logits))
    # That kernel gives float32, ignores a label of -100, and may overwrite the logits.
    compute = rlhf_ext.ops._overwriting_logprobs if inplace_backward else rlhf_ext.token_logprobs
    return compute(logits, labels, labels != -100).float()


_PATCH = Patch(
    _HOST,
    _THEIRS,
    {
        f"{_ALGORITHMS}:compute_gae_advantage_return": compute_gae_advantage_return,
        f"{_ALGORITHMS}:compute_policy_loss_vanilla": compute_policy_loss_vanilla,
        f"{_ALGORITHMS}:compute_value_loss": compute_value_loss,
        f"{_ALGORITHMS}:kl_penalty": kl_penalty,
        f"{_FUNCTIONAL}:logprobs_from_logits": logprobs_from_logits,
    },
    [_algorithms.ADV_ESTIMATOR_REGISTRY, _algorithms.POLICY_LOSS_REGISTRY],
)


def patch() -> None:
    """Swaps all five functions into verl, here and in the workers of any later Ray job."""
    if _PATCH.applied:
        return
    _PATCH.apply()
    _ray.carry("verl")
    if not inherited("verl"):
        announce(_PATCH)


def unpatch() -> None:
    """Gives verl its own functions back. Workers that are already running keep ours."""
    _PATCH.undo()
    _ray.drop("verl")


_algorithms.register_policy_loss("rlhf_ext")(compute_policy_loss_vanilla)
if asked_for("verl"):
    patch()
