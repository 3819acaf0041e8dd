"""OpenRLHF's advantages, KL, losses and log-probs, under its names and signatures.

`patch()` swaps them all in. `python -m rlhf_ext.integrations.openrlhf ARGUMENTS` does that and runs
`openrlhf.cli.train_ppo_ray`.
"""

import functools
import importlib
import runpy
import sys
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from _rlhf_ext_hooks import inherited, openrlhf_worker
from rlhf_ext.integrations import _ray
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._patch import Patch, announce
from rlhf_ext.integrations._responses import looped_gae, sequences, undivided
from rlhf_ext.integrations._serving import (
    or_host,
    require,
    require_flags,
    require_number,
    require_plain,
    require_tokens,
    require_wide,
    softmax_dtype,
)

__all__ = [
    "PolicyLoss",
    "ValueLoss",
    "compute_approx_kl",
    "get_advantages_and_returns",
    "get_cumulative_returns",
    "log_probs_from_logits",
    "patch",
    "unpatch",
]

_HOST = Host("openrlhf", "openrlhf", "0.11.2")
_LOSSES, _UTILS = "openrlhf.models.loss", "openrlhf.models.utils"
_EXPERIENCE = openrlhf_worker.EXPERIENCE
_GAE = "RemoteExperienceMaker.get_advantages_and_returns"
_RETURNS = "RemoteExperienceMaker.get_cumulative_returns"
_THEIRS = _HOST.load(
    {
        f"{_LOSSES}:PolicyLoss.forward": "13885cac",
        f"{_LOSSES}:ValueLoss.forward": "aff27997",
        f"{_LOSSES}:aggregate_loss": "c19590b5",
        f"{_UTILS}:compute_approx_kl": "912ae3cb",
        f"{_UTILS}:log_probs_from_logits": "0b01d685",
        f"{_UTILS}:masked_mean": "a4c609bc",
    }
)
_losses: Any = importlib.import_module(_LOSSES)
_utils = importlib.import_module(_UTILS)


@functools.cache
def _experience_patch() -> Patch:
    """Builds the patch of OpenRLHF's experience maker.

    It is separate because that module imports vLLM, which most of the workers should not.
    """
    theirs = _HOST.load(
        {f"{_EXPERIENCE}:{_GAE}": "e5d4ec7c", f"{_EXPERIENCE}:{_RETURNS}": "cde85b41"}
    )
    ours: dict[str, Any] = {_GAE: get_advantages_and_returns, _RETURNS: get_cumulative_returns}
    return Patch(
        _HOST, theirs, {f"{_EXPERIENCE}:{name}": _as_method(f) for name, f in ours.items()}
    )


def _as_method(function: Any) -> Any:
    return lambda self, *args, **kwargs: function(*args, **kwargs)


def _their_method(name: str) -> Any:
    return lambda *args, **kwargs: _experience_patch().originals[name](None, *args, **kwargs)


@or_host(_their_method(_GAE))
@torch.no_grad()
def get_advantages_and_returns(
    values: Tensor, rewards: Tensor, action_mask: Tensor | None, gamma: float, lambd: float
) -> tuple[Tensor, Tensor]:
    """Computes GAE's advantages and returns.

    A masked token is a step with no reward and no value, and is discounted like any other.
    """
    require_plain(values, rewards, action_mask)
    if action_mask is not None:
        values, rewards = action_mask * values, action_mask * rewards
    return looped_gae(rewards, values, None, gamma, lambd)


@or_host(_their_method(_RETURNS))
@torch.no_grad()
def get_cumulative_returns(rewards: Tensor, action_mask: Tensor | None, gamma: float) -> Tensor:
    """Computes discounted returns, with masked tokens as in `get_advantages_and_returns`."""
    require_plain(rewards, action_mask)
    require(rewards.dim() == 2)
    kept = rewards if action_mask is None else action_mask * rewards
    return rlhf_ext.discounted_returns(kept, gamma=require_number(gamma)).to(rewards.dtype)


@or_host(_THEIRS["compute_approx_kl"])
def compute_approx_kl(
    log_probs: Tensor,
    log_probs_base: Tensor,
    log_probs_old: Tensor | None = None,
    kl_estimator: str = "k1",
    unbiased_gradient: bool = False,
) -> Tensor:
    """Estimates the KL per token, in float32, clamped to [-10, 10]."""
    require_plain(log_probs, log_probs_base)
    require(kl_estimator in ("k1", "k2", "k3"))
    require(torch.float64 not in (log_probs.dtype, log_probs_base.dtype))
    options: dict[str, Any] = {"estimator": kl_estimator, "clamp": 10.0, "reduction": "none"}
    gradient = "k2" if unbiased_gradient else None
    kl = rlhf_ext.masked_kl(log_probs, log_probs_base, gradient=gradient, **options)
    if not unbiased_gradient or log_probs_old is None:
        return kl
    with torch.no_grad():
        weights = (
            (log_probs.float() - log_probs_old.float()).exp_().clamp_(max=_utils.KL_IS_WEIGHT_CLIP)
        )
    # The same value, with its gradient weighted.
    return torch.addcmul(kl.detach(), weights, kl - kl.detach())


@or_host(_THEIRS["log_probs_from_logits"])
def _unscaled_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    require_tokens(logits, labels)
    # On a GPU, OpenRLHF gives logits of over 16 bits to FlashAttention's kernel, which returns
    # float32 and ignores a label of -100.
    if logits.is_cuda and logits.element_size() > 2:
        return rlhf_ext.token_logprobs(logits, labels, labels != -100).float()
    return rlhf_ext.token_logprobs(logits, labels).to(softmax_dtype(logits))


def log_probs_from_logits(logits: Tensor, labels: Tensor, temperature: float = 1.0) -> Tensor:
    """Computes the log-probs of `labels`.

    Like OpenRLHF's, this divides the caller's logits by the temperature in place.
    """
    return _unscaled_log_probs(logits if temperature == 1 else logits.div_(temperature), labels)


def _divide(
    total: Tensor, mask: Tensor | None, tokens: Tensor, by_token: bool, *sizes: Any
) -> Tensor:
    """Divides the sum of the tokens' losses, or of the rows' means, as `aggregate_loss` does."""
    dp_size, batch_num_tokens, global_batch_size = sizes
    count = batch_num_tokens if by_token else global_batch_size
    if mask is None:
        require(by_token and count is None)  # OpenRLHF raises.
    elif count is not None:
        return total / count * dp_size
    elif not by_token:
        return total / sequences(mask)
    return total / tokens


@torch.no_grad()
def _correction(
    module: Any, old: Tensor, rollout: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Importance weights for a sampler that is off policy, its KL, and the share out of bounds."""
    require(module.is_correction_gating == "ratio")
    require_wide(old, rollout)
    mean, by_sequence = _THEIRS["masked_mean"], module.is_correction_level == "seq"
    log_weights = old - rollout
    weights = log_weights.exp()
    gated = mean(log_weights, mask, -1).exp().unsqueeze(-1) if by_sequence else weights
    bounded = gated.clamp(*module.is_correction_threshold)
    outside = bounded != gated
    weights = bounded if module.is_correction_mode == "clip" else weights.masked_fill(outside, 0)
    return weights, -mean(log_weights, mask), mean(outside.float(), None if by_sequence else mask)


@or_host(_THEIRS["PolicyLoss.forward"])
def _policy_forward(
    self: Any,
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    action_mask: Tensor | None = None,
    rollout_log_probs: Any = None,
    dp_size: int = 1,
    batch_num_tokens: float | Tensor | None = None,
    global_batch_size: float | Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    require(self.policy_loss_type == "ppo")
    require_plain(log_probs, old_log_probs, advantages, action_mask, rollout_log_probs)
    require_wide(log_probs, old_log_probs)
    require_flags(action_mask)
    require(advantages.dim() == log_probs.dim())
    weights = sampler_kl = filtered = None
    if self.is_correction_level != "off":
        require(rollout_log_probs is not None)
        weights, sampler_kl, filtered = _correction(
            self, old_log_probs, rollout_log_probs, action_mask
        )
    total, stats = rlhf_ext.ppo_loss(
        log_probs,
        old_log_probs,
        advantages,
        action_mask,
        clip=self.clip_eps_low,
        clip_high=self.clip_eps_high,
        dual_clip=self.dual_clip,
        weights=weights,
        **undivided(not self.token_level_loss),
    )
    tokens, sizes = stats["tokens"], (dp_size, batch_num_tokens, global_batch_size)
    loss = _divide(total, action_mask, tokens, self.token_level_loss, *sizes)
    # OpenRLHF takes its KL before the log-ratio's clamp, and its means over no tokens are NaN.
    unclamped = rlhf_ext.masked_kl(
        old_log_probs.detach(), log_probs.detach(), action_mask, estimator="k1", reduction="sum"
    )
    clipped = stats["clip_fraction"] * (tokens / tokens)
    return loss, clipped.float(), unclamped / tokens, sampler_kl, filtered


@or_host(_THEIRS["ValueLoss.forward"])
def _value_forward(
    self: Any,
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    action_mask: Tensor | None = None,
    dp_size: int = 1,
    batch_num_tokens: float | Tensor | None = None,
    global_batch_size: float | Tensor | None = None,
) -> Tensor:
    require_plain(values, old_values, returns, action_mask)
    require_wide(values, returns)
    require_flags(action_mask)
    if self.clip_eps is None:
        old_values = returns  # Unused, and so perhaps None.
    require_wide(values, old_values)
    reducing = undivided(not self.token_level_loss)
    total, stats = rlhf_ext.value_loss(
        values, old_values, returns, action_mask, clip=self.clip_eps, **reducing
    )
    sizes = (dp_size, batch_num_tokens, global_batch_size)
    return _divide(total, action_mask, stats["tokens"], self.token_level_loss, *sizes)


class PolicyLoss(_losses.PolicyLoss):  # type: ignore[misc]
    """OpenRLHF's `PolicyLoss`, computed by `ppo_loss`.

    GSPO, and corrections gated by anything but the ratio, run OpenRLHF's own code.
    """

    forward = _policy_forward


class ValueLoss(_losses.ValueLoss):  # type: ignore[misc]
    """OpenRLHF's `ValueLoss`, computed by `value_loss`."""

    forward = _value_forward


_MODELS_PATCH = Patch(
    _HOST,
    _THEIRS,
    {
        f"{_LOSSES}:PolicyLoss.forward": _policy_forward,
        f"{_LOSSES}:ValueLoss.forward": _value_forward,
        f"{_UTILS}:compute_approx_kl": compute_approx_kl,
        f"{_UTILS}:log_probs_from_logits": log_probs_from_logits,
    },
)


def patch() -> None:
    """Swaps these functions into OpenRLHF, here and in the workers of any later Ray job."""
    patches = (_experience_patch(), _MODELS_PATCH)
    if all(part.applied for part in patches):
        return
    for part in patches:
        part.check()
    for part in patches:
        part.apply()
    _ray.carry("openrlhf")
    if not inherited("openrlhf"):
        announce(*patches)


def unpatch() -> None:
    """Gives OpenRLHF its own functions back. Workers that are already running keep ours."""
    _MODELS_PATCH.undo()
    if _experience_patch.cache_info().currsize:
        _experience_patch().undo()
    _ray.drop("openrlhf")


def _patch_worker() -> None:
    """Patches the parts of OpenRLHF that this worker has imported."""
    _MODELS_PATCH.apply()
    if hasattr(sys.modules.get(_EXPERIENCE), "RemoteExperienceMaker"):
        _experience_patch().apply()


if __name__ == "__main__":
    # Under its real name, by which the workers will look for these functions.
    importlib.import_module("rlhf_ext.integrations.openrlhf").patch()
    runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__", alter_sys=True)
elif inherited("openrlhf"):
    _patch_worker()
