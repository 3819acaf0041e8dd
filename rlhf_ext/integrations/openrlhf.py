"""OpenRLHF's advantages, KL, losses and log-probs, under its names and signatures.

`patch()` swaps them all in. `python -m rlhf_ext.integrations.openrlhf ARGUMENTS` does that and runs
`openrlhf.cli.train_ppo_ray`.
"""

import functools
import importlib
import inspect
import json
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from _rlhf_ext_hooks import EARLIER_HOOK, OPENRLHF_EXPERIENCE, driver_variable, inherited
from rlhf_ext._errors import ArgumentError
from rlhf_ext.integrations import _openrlhf_losses, _ray
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._patch import Patch, Swaps
from rlhf_ext.integrations._probes import openrlhf as _cases
from rlhf_ext.integrations._responses import looped_gae
from rlhf_ext.integrations._serving import (
    HalfServedError,
    or_host,
    require,
    require_number,
    require_plain,
    require_tokens,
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
_PATCH = Patch(_HOST)
_LOSSES, _UTILS = "openrlhf.models.loss", "openrlhf.models.utils"
_LOGPROBS = f"{_UTILS}:log_probs_from_logits"
_MAKER = f"{OPENRLHF_EXPERIENCE}:RemoteExperienceMaker"
_PolicyLoss, _ValueLoss = (_HOST.find(f"{_LOSSES}:{name}") for name in ("PolicyLoss", "ValueLoss"))
_HOOK = "worker_process_setup_hook"
# By name: vLLM starts Ray again with an actor's environment, which must hold no function.
_OUR_HOOK = "_rlhf_ext_hooks.openrlhf_worker.set_up"


def _or_method(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `or_host`, for the experience maker's method of the same name, without its `self`."""
    target = f"{_MAKER}.{function.__name__}"

    @functools.wraps(function)
    def theirs(*args: Any, **kwargs: Any) -> Any:
        by_name = inspect.signature(function).bind(*args, **kwargs).arguments
        return _experience_swaps()[target][0](None, **by_name)

    return or_host(theirs, _HOST.name_of(target))(function)


@_or_method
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


@_or_method
@torch.no_grad()
def get_cumulative_returns(rewards: Tensor, action_mask: Tensor | None, gamma: float) -> Tensor:
    """Computes discounted returns, with masked tokens as in `get_advantages_and_returns`."""
    require_plain(rewards, action_mask)
    require(rewards.dim() == 2, "the rewards are not [rows, tokens]")
    kept = rewards if action_mask is None else action_mask * rewards
    return rlhf_ext.discounted_returns(kept, gamma=require_number(gamma)).to(rewards.dtype)


@_HOST.replaces(f"{_UTILS}:compute_approx_kl", _cases.kls)
def compute_approx_kl(
    log_probs: Tensor,
    log_probs_base: Tensor,
    log_probs_old: Tensor | None = None,
    kl_estimator: str = "k1",
    unbiased_gradient: bool = False,
) -> Tensor:
    """Estimates the KL per token, in float32, clamped to [-10, 10]."""
    require_plain(log_probs, log_probs_base)
    require(kl_estimator in ("k1", "k2", "k3"), "the estimator is unknown")
    require(torch.float64 not in (log_probs.dtype, log_probs_base.dtype), "an input is float64")
    options: dict[str, Any] = {"estimator": kl_estimator, "clamp": 10.0, "reduction": "none"}
    gradient = "k2" if unbiased_gradient else None
    kl = rlhf_ext.masked_kl(log_probs, log_probs_base, gradient=gradient, **options)
    if not unbiased_gradient or log_probs_old is None:
        return kl
    with torch.no_grad():
        weights = (
            (log_probs.float() - log_probs_old.float())
            .exp_()
            .clamp_(max=sys.modules[_UTILS].KL_IS_WEIGHT_CLIP)
        )
    # The same value, with its gradient weighted.
    return torch.addcmul(kl.detach(), weights, kl - kl.detach())


def _unscaled_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    # On a GPU, OpenRLHF gives logits of over 16 bits to FlashAttention's kernel, which returns
    # float32 and ignores a label of -100.
    if logits.is_cuda and logits.element_size() > 2:
        return rlhf_ext.token_logprobs(logits, labels, labels != -100).float()
    return rlhf_ext.token_logprobs(logits, labels).to(softmax_dtype(logits))


@_HOST.replaces(_LOGPROBS, _cases.logprobs)
def log_probs_from_logits(logits: Tensor, labels: Tensor, temperature: float = 1.0) -> Tensor:
    """Computes the log-probs of `labels`.

    Like OpenRLHF's, this divides the caller's logits by the temperature in place.
    """
    require_tokens(logits, labels)
    if temperature != 1:
        logits.div_(temperature)
    try:
        return _unscaled_log_probs(logits, labels)
    except ArgumentError as error:
        theirs = _HOST.probes[_LOGPROBS].theirs
        finish = functools.partial(theirs, logits=logits, labels=labels, temperature=1.0)
        raise HalfServedError(str(error), finish) from None


_policy_forward = _HOST.replaces(
    f"{_LOSSES}:PolicyLoss.forward",
    lambda: _cases.policy_losses(_PolicyLoss),
    options=_cases.POLICY_OPTIONS,
)(_openrlhf_losses.policy_forward)
_value_forward = _HOST.replaces(
    f"{_LOSSES}:ValueLoss.forward",
    lambda: _cases.value_losses(_ValueLoss),
    options=("clip_eps", "token_level_loss"),
)(_openrlhf_losses.value_forward)


class PolicyLoss(_PolicyLoss):  # type: ignore[misc, valid-type]
    """OpenRLHF's `PolicyLoss`, computed by `ppo_loss`.

    Corrections gated by anything but the ratio run OpenRLHF's own code.
    """

    forward = _policy_forward


class ValueLoss(_ValueLoss):  # type: ignore[misc, valid-type]
    """OpenRLHF's `ValueLoss`, computed by `value_loss`."""

    forward = _value_forward


_HOST.verify()
_MODEL_SWAPS = {target: (probe.theirs, probe.ours) for target, probe in _HOST.probes.items()}


@functools.cache
def _experience_swaps() -> Swaps:
    """Those of the experience maker. Its module imports vLLM, which most workers should not."""
    swaps = {}
    for exported, cases in (
        (get_advantages_and_returns, _cases.advantages),
        (get_cumulative_returns, _cases.returns),
    ):
        target = f"{_MAKER}.{exported.__name__}"
        ours = _HOST.replaces(target, cases)(exported.__wrapped__)  # type: ignore[attr-defined]
        swaps[target] = _HOST.probes[target].theirs, ours
    _HOST.verify(*swaps)
    return swaps


def patch() -> None:
    """Swaps these functions into OpenRLHF, here and in the workers of any later Ray job."""
    swaps = {**_experience_swaps(), **_MODEL_SWAPS}
    if _PATCH.applied.keys() == swaps.keys():
        return
    _PATCH.apply(swaps)
    _ray.carry("openrlhf", _add_hook)
    if not inherited("openrlhf"):
        _PATCH.announce()


def unpatch() -> None:
    """Gives OpenRLHF its own functions back. Workers that are already running keep ours."""
    _PATCH.undo()
    _ray.drop("openrlhf")


def _add_hook(job: _ray.Job) -> None:
    """Has the job's workers run our set-up hook, and after it the job's own."""
    # Ray refuses a driver that sets again what `ray job submit` has set.
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env")
    if callable(earlier := job.get(_HOOK)) or (submitted or {}).get(_HOOK):
        del job["env_vars"][driver_variable("openrlhf")]
        _ray.warn(
            "openrlhf", f"the job has a {_HOOK}. Give that to ray.init() instead, by its name"
        )
    elif earlier != _OUR_HOOK:
        job[_HOOK] = _OUR_HOOK
        job["env_vars"] |= {EARLIER_HOOK: earlier} if earlier else {}


def _patch_worker() -> None:
    """Patches the parts of OpenRLHF that this worker has imported."""
    _PATCH.apply(_MODEL_SWAPS)
    if hasattr(sys.modules.get(OPENRLHF_EXPERIENCE), "RemoteExperienceMaker"):
        _PATCH.apply(_experience_swaps())


if __name__ == "__main__":
    # Under its real name, by which the workers will look for these functions.
    importlib.import_module("rlhf_ext.integrations.openrlhf").patch()
    runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__", alter_sys=True)
elif inherited("openrlhf"):
    _patch_worker()
