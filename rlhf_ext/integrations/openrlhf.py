"""OpenRLHF's advantages, KL, losses and log-probs, under its names and signatures.

`patch()` swaps them all in. `python -m rlhf_ext.integrations.openrlhf ARGUMENTS` does that and runs
`openrlhf.cli.train_ppo_ray`.
"""

import functools
import importlib
import inspect
import runpy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from _rlhf_ext_hooks import inherited, openrlhf_worker
from rlhf_ext.integrations import _openrlhf_losses, _ray
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._patch import Patch, announce, apply_all
from rlhf_ext.integrations._probe import Probe
from rlhf_ext.integrations._probes import openrlhf as _cases
from rlhf_ext.integrations._responses import looped_gae
from rlhf_ext.integrations._serving import (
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

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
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
    cases = {_GAE: _cases.advantages, _RETURNS: _cases.returns}
    _HOST.verify(
        {
            name: Probe(f, functools.partial(theirs[name], None), cases[name])
            for name, f in ours.items()
        }
    )
    return Patch(
        _HOST, theirs, {f"{_EXPERIENCE}:{name}": _as_method(f) for name, f in ours.items()}
    )


def _as_method(function: Any) -> Any:
    return lambda self, *args, **kwargs: function(*args, **kwargs)


def _or_method(name: str) -> _Decorator:
    def theirs(*args: Any, **kwargs: Any) -> Any:
        return _experience_patch().originals[name](None, *args, **kwargs)

    return or_host(theirs, f"openrlhf.{name}")


def _called_like(theirs: Any) -> _Decorator:
    """Decorates our function to take the arguments of `theirs`, which in 0.11.0 are only some."""

    def decorate(ours: Any) -> Any:
        signature = inspect.signature(theirs)
        given, own = (
            {(p.name, p.default) for p in s.parameters.values()}
            for s in (signature, inspect.signature(ours))
        )

        @functools.wraps(ours)
        def call(*args: Any, **kwargs: Any) -> Any:
            return ours(**signature.bind(*args, **kwargs).arguments)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call if given < own else ours

    return decorate


@_or_method(_GAE)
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


@_or_method(_RETURNS)
@torch.no_grad()
def get_cumulative_returns(rewards: Tensor, action_mask: Tensor | None, gamma: float) -> Tensor:
    """Computes discounted returns, with masked tokens as in `get_advantages_and_returns`."""
    require_plain(rewards, action_mask)
    require(rewards.dim() == 2, "the rewards are not [rows, tokens]")
    kept = rewards if action_mask is None else action_mask * rewards
    return rlhf_ext.discounted_returns(kept, gamma=require_number(gamma)).to(rewards.dtype)


@or_host(_THEIRS["compute_approx_kl"])
@_called_like(_THEIRS["compute_approx_kl"])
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


_policy_forward = or_host(_THEIRS["PolicyLoss.forward"])(_openrlhf_losses.policy_forward)
_value_forward = or_host(_THEIRS["ValueLoss.forward"])(_openrlhf_losses.value_forward)


class PolicyLoss(_losses.PolicyLoss):  # type: ignore[misc]
    """OpenRLHF's `PolicyLoss`, computed by `ppo_loss`.

    Corrections gated by anything but the ratio run OpenRLHF's own code.
    """

    forward = _policy_forward


class ValueLoss(_losses.ValueLoss):  # type: ignore[misc]
    """OpenRLHF's `ValueLoss`, computed by `value_loss`."""

    forward = _value_forward


_MEANS = ("aggregate_loss", "masked_mean")
_PROBES = {
    "PolicyLoss.forward": Probe(
        _policy_forward,
        _THEIRS["PolicyLoss.forward"],
        lambda: _cases.policy_losses(_losses.PolicyLoss),
        _MEANS,
        _cases.POLICY_OPTIONS,
    ),
    "ValueLoss.forward": Probe(
        _value_forward,
        _THEIRS["ValueLoss.forward"],
        lambda: _cases.value_losses(_losses.ValueLoss),
        _MEANS,
        ("clip_eps", "token_level_loss"),
    ),
    "compute_approx_kl": Probe(compute_approx_kl, _THEIRS["compute_approx_kl"], _cases.kls),
    "log_probs_from_logits": Probe(
        log_probs_from_logits, _THEIRS["log_probs_from_logits"], _cases.logprobs
    ),
}
_HOST.verify(_PROBES)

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
    apply_all(*patches)
    _ray.carry("openrlhf")
    if not inherited("openrlhf"):
        announce(
            *patches, reaches="the trainers of train_ppo_ray, and any other that runs an Actor"
        )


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
