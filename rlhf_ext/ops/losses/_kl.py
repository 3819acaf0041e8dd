"""Estimators of the KL divergence from sampled tokens, and the loss made of them."""

import math
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._arguments import Batch, number, option
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops.losses._declaration import Terms, per_token_loss
from rlhf_ext.ops.losses._policy import exp_excess, limited
from rlhf_ext.ops.losses._reduction import check_reduction
from rlhf_ext.ops.losses._run import run_loss

# The kernels take an index into this, so the order matters.
ESTIMATORS = ("k1", "k2", "k3", "abs")


def masked_kl(
    logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor | None = None,
    *,
    old_logprobs: Tensor | None = None,
    estimator: str = "k3",
    gradient: str | None = None,
    clamp: float | None = None,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Estimates KL(policy || reference) from the log-probs of sampled tokens.

    The estimators are those of Schulman 2020, "Approximating KL Divergence".

    Args:
        logprobs: `[..., T]`, under the policy.
        ref_logprobs: `[..., T]`, under the reference model.
        old_logprobs: `[..., T]`, under the policy that sampled the tokens. Each token's estimate,
            after any `clamp`, is then multiplied by `exp(logprobs - old_logprobs)`, with the
            gradient through both factors. That log-ratio is limited as in `ppo_loss`.
        estimator: with `d = logprobs - ref_logprobs`: "k1" is `d`, "k2" is `d**2 / 2`, "k3" is
            `exp(-d) - 1 + d`, and "abs" is `|d|`. As a loss, k1 regularises nothing.
        gradient: keep the value of `estimator`, but take this estimator's gradient.
        clamp: limit each token's value to [-clamp, clamp]. Strictly outside, the gradient is 0
            unless `gradient` is set.
        mask, reduction, normalizer, cu_seqlens: as in `masked_reduce`.
    """
    batch = Batch("logprobs", logprobs, cu_seqlens)
    batch.mask(mask)
    reducing = check_reduction(batch, mask, cu_seqlens, reduction, normalizer)
    batch.per_token("ref_logprobs", ref_logprobs)
    check_not_swapped("logprobs", logprobs, "ref_logprobs", ref_logprobs)
    options = (
        option("estimator", estimator, ESTIMATORS),
        None if gradient is None else option("gradient", gradient, ESTIMATORS),
        math.inf if clamp is None else number("clamp", clamp, 0),
    )
    if old_logprobs is None:
        return run_loss(_terms, serves(logprobs), logprobs, (ref_logprobs,), options, reducing)
    batch.per_token("old_logprobs", old_logprobs)
    others = ref_logprobs, old_logprobs
    return run_loss(_weighted_terms, serves(logprobs), logprobs, others, options, reducing)


def check_not_swapped(name: str, trained: Tensor, other_name: str, other: Tensor) -> None:
    """Refuses a call in which only the reference's or the teacher's tensor wants a gradient."""
    if other.requires_grad and not trained.requires_grad:
        raise ArgumentValueError(
            f"{other_name} requires grad and {name} does not: were they swapped? The model that is "
            f"trained comes first, and only it gets a gradient. If not, detach {other_name}."
        )


@per_token_loss("masked_kl")
def _terms(
    logprobs: Tensor, ref_logprobs: Tensor, estimator: int, gradient: int | None, clamp: float
) -> Terms:
    d = logprobs - ref_logprobs
    if gradient is None and clamp == math.inf:
        return estimate_kl(estimator, d), []
    value = estimate_kl(estimator, d.detach())
    if gradient is None:
        # Zero d, not the result: an overflowed derivative times a gradient of 0 would be NaN.
        gradient, d = estimator, torch.where(value.abs() > clamp, 0, d)
    return _WithGradientOf.apply(value.clamp(-clamp, clamp), estimate_kl(gradient, d)), []


@per_token_loss("weighted_kl")
def _weighted_terms(logprobs: Tensor, ref_logprobs: Tensor, old: Tensor, *options: Any) -> Terms:
    return limited(logprobs - old).exp() * _terms.terms(logprobs, ref_logprobs, *options)[0], []


def estimate_kl(estimator: int, d: Tensor) -> Tensor:
    """Each token's estimate of the KL, from its log-ratio `d`, in plain PyTorch."""
    name = ESTIMATORS[estimator]
    if name == "k1":
        return d
    if name == "k2":
        return d * d / 2
    if name == "k3":
        return exp_excess(-d)
    # The gradient of abs would hide a NaN as 0.
    return d * torch.where(d.isnan(), d, d.sign()).detach()


class _WithGradientOf(torch.autograd.Function):
    """Has the value of its first argument, and the gradient of its second."""

    # Not value + (guide - guide.detach()), which is NaN where the guide overflows.
    @staticmethod
    def forward(ctx: Any, value: Tensor, guide: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream
