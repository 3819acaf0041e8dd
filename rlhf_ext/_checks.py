"""What each op accepts. The compiled ops and their plain-PyTorch twins both start here."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf_ext._arguments import FLAG, INDEX, LARGEST, Batch, number, option, positive

# The kernels know these by position.
ESTIMATORS = ("k1", "k2", "k3", "abs")
REDUCTIONS = ("none", "sum", "token_mean", "seq_mean_token_mean", "seq_mean_token_sum")
PPO_STATS = ("tokens", "clip_fraction", "dual_clip_fraction", "approx_kl", "mean_log_ratio")
VALUE_STATS = ("tokens", "clip_fraction")
STATS = {"ppo_loss": PPO_STATS, "value_loss": VALUE_STATS}


def gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None,
    gamma: float,
    lam: float | Tensor,
    truncated: Tensor | None,
    bootstrap_values: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[float, Tensor | None, float]:
    """Returns gamma, the per-row lam if there is one, and otherwise lam."""
    batch = Batch("rewards", rewards, cu_seqlens)
    batch.per_token("values", values)
    batch.mask(mask)
    if (truncated is None) != (bootstrap_values is None):
        given = "bootstrap_values" if truncated is None else "truncated"
        raise ValueError(f"truncated and bootstrap_values must come together, got only {given}")
    if truncated is not None:
        batch.per_row("truncated", truncated, FLAG)
        batch.per_row("bootstrap_values", bootstrap_values)
    gamma = number("gamma", gamma, 0, 1)
    if isinstance(lam, Tensor):
        batch.per_row("lam", lam)
        return gamma, lam, 1.0
    return gamma, None, number("lam", lam, 0, 1)


def discounted_returns(
    rewards: Tensor, mask: Tensor | None, gamma: float, cu_seqlens: Tensor | None
) -> float:
    """Returns gamma."""
    Batch("rewards", rewards, cu_seqlens).mask(mask)
    return number("gamma", gamma, 0, 1)


def rollout_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor | None,
    dim: int,
    gamma: float,
    lam: float,
) -> tuple[int, float, float]:
    """Returns dim, gamma and lam."""
    batch = Batch("rewards", rewards)
    dim = batch.axis(dim)
    batch.per_token("values", values)
    batch.per_token("terminated", terminated, FLAG)
    if truncated is not None:
        batch.per_token("truncated", truncated, FLAG)
    shape = batch.beside("next_values", next_values).shape
    if len(shape) != len(batch.shape) or shape != batch.shape:
        short = batch.shape[:dim] + batch.shape[dim + 1 :]
        if shape != short:
            raise ValueError(
                f"next_values must have the shape of rewards, {list(batch.shape)}, or that shape "
                f"without dim {dim}, {list(short)}, got {list(shape)}"
            )
        if truncated is not None:
            raise ValueError(
                f"with truncated, next_values must have the shape of rewards, {list(batch.shape)}, "
                f"got {list(shape)}: that form cannot hold the value of a truncated episode's "
                "final observation"
            )
    return dim, number("gamma", gamma, 0, 1), number("lam", lam, 0, 1)


def whiten(
    x: Tensor,
    mask: Tensor | None,
    dim: int | None,
    keep_mean: bool,
    correction: float,
    eps: float,
    process_group: object,
) -> tuple[int | None, bool, float, float]:
    """Returns dim, keep_mean, correction and eps."""
    batch = Batch("x", x)
    batch.mask(mask)
    if not isinstance(keep_mean, bool):
        raise TypeError(f"keep_mean must be a bool, got {type(keep_mean).__name__}")
    if process_group is not None:
        if dim is not None:
            raise ValueError(f"process_group needs dim=None, got dim={dim}")
        if not isinstance(process_group, torch.distributed.ProcessGroup):
            raise TypeError(
                "process_group must be a torch.distributed.ProcessGroup that this rank belongs "
                f"to, got {type(process_group).__name__}"
            )
    return (
        None if dim is None else batch.axis(dim),
        keep_mean,
        number("correction", correction, 0, LARGEST),
        number("eps", eps, 0, LARGEST),
    )


def kl_rewards(
    scores: Tensor,
    logprobs: Tensor,
    ref_logprobs: Tensor,
    mask: Tensor | None,
    beta: float | Tensor,
    estimator: str,
    truncated: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[int, float | Tensor]:
    """Returns the estimator and beta."""
    batch = Batch("logprobs", logprobs, cu_seqlens)
    batch.per_row("scores", scores)
    batch.per_token("ref_logprobs", ref_logprobs)
    batch.mask(mask)
    if truncated is not None:
        batch.per_row("truncated", truncated, FLAG)
    return option("estimator", estimator, ESTIMATORS), batch.coefficient("beta", beta)


class Loss(NamedTuple):
    """A checked call of a loss, all but the first argument. Limits left out are infinite."""

    name: str
    inputs: tuple[Tensor | None, ...]
    options: tuple[float | None, ...]
    mask: Tensor | None
    cu_seqlens: Tensor | None
    reduction: int
    normalizer: Tensor | float | None


# mask, cu_seqlens, reduction and normalizer: as the caller gave them, and checked.
Reducing = tuple[Tensor | None, Tensor | None, str, Tensor | float | None]
_Reducing = tuple[Tensor | None, Tensor | None, int, Tensor | float | None]


def _reducing(name: str, first: Tensor, given: Reducing) -> tuple[Batch, _Reducing]:
    mask, cu_seqlens, reduction, normalizer = given
    batch = Batch(name, first, cu_seqlens)
    batch.mask(mask)
    return batch, (mask, cu_seqlens, *_reduction(batch, reduction, normalizer))


def _reduction(
    batch: Batch, reduction: str, normalizer: Tensor | float | None
) -> tuple[int, Tensor | float | None]:
    index = option("reduction", reduction, REDUCTIONS)
    if normalizer is not None:
        if reduction in ("none", "sum"):
            raise ValueError(
                f"normalizer needs a reduction with a denominator, got reduction={reduction!r}"
            )
        normalizer = batch.coefficient("normalizer", normalizer)
    return index, normalizer


def _not_swapped(name: str, policy: Tensor, reference: Tensor) -> None:
    if reference.requires_grad and not policy.requires_grad:
        raise ValueError(
            f"ref_{name} requires grad and {name} does not: were they swapped? The policy comes "
            f"first, and only it gets a gradient. If not, detach ref_{name}."
        )


def masked_kl(
    logprobs: Tensor,
    ref_logprobs: Tensor,
    estimator: str,
    gradient: str | None,
    clamp: float | None,
    reducing: Reducing,
) -> Loss:
    batch, checked = _reducing("logprobs", logprobs, reducing)
    batch.per_token("ref_logprobs", ref_logprobs)
    _not_swapped("logprobs", logprobs, ref_logprobs)
    options = (
        option("estimator", estimator, ESTIMATORS),
        None if gradient is None else option("gradient", gradient, ESTIMATORS),
        math.inf if clamp is None else number("clamp", clamp, 0),
    )
    return Loss("masked_kl", (ref_logprobs,), options, *checked)


def ppo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    weights: Tensor | None,
    clip: float,
    clip_high: float | None,
    dual_clip: float | None,
    reducing: Reducing,
) -> Loss:
    batch, checked = _reducing("logprobs", logprobs, reducing)
    batch.per_token("old_logprobs", old_logprobs)
    shape = batch.beside("advantages", advantages).shape
    if len(shape) != len(batch.shape) or shape != batch.shape:
        rows = batch.row_shape
        if shape != (rows if len(shape) == len(rows) else (*rows, 1)):
            raise ValueError(
                f"advantages must have the shape of logprobs, {list(batch.shape)}, or one entry "
                f"per row, {list(rows)} or {[*rows, 1]}, got {list(shape)}"
            )
    if weights is not None:
        batch.per_token("weights", weights)
    clip = number("clip", clip, 0)
    clip_high = clip if clip_high is None else number("clip_high", clip_high, 0)
    dual_clip = math.inf if dual_clip is None else number("dual_clip", dual_clip, -math.inf)
    if dual_clip <= 1:
        raise ValueError(f"dual_clip must be above 1, got {dual_clip}")
    inputs = (old_logprobs, advantages, weights)
    return Loss("ppo_loss", inputs, (clip, clip_high, dual_clip), *checked)


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None, reducing: Reducing
) -> Loss:
    batch, checked = _reducing("values", values, reducing)
    batch.per_token("old_values", old_values)
    batch.per_token("returns", returns)
    options = (math.inf if clip is None else number("clip", clip, 0),)
    return Loss("value_loss", (old_values, returns), options, *checked)


def masked_reduce(x: Tensor, reducing: Reducing) -> Loss:
    return Loss("masked_reduce", (), (), *_reducing("x", x, reducing)[1])


def _temperature(value: float) -> float:
    # Its reciprocal must be a normal float32.
    return number("temperature", positive("temperature", value), 1e-30, 1e30)


def _positions(name: str, first: Tensor, mask: Tensor | None) -> Batch:
    """For logits or hidden states, whose "rows" are the positions."""
    batch = Batch(name, first)
    if batch.shape[-1] == 0:
        raise ValueError(f"{name} must not have an empty last axis, got {list(batch.shape)}")
    if mask is not None:
        batch.per_row("mask", mask, FLAG, "position")
    return batch


def token_logprobs(
    logits: Tensor, tokens: Tensor, mask: Tensor | None, temperature: float
) -> float:
    """Returns the temperature."""
    _positions("logits", logits, mask).per_row("tokens", tokens, INDEX, "position")
    return _temperature(temperature)


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    temperature: float,
) -> tuple[float, torch.dtype]:
    """Returns the temperature, and the dtype of the product."""
    batch = _positions("hidden", hidden, mask)
    batch.per_row("tokens", tokens, INDEX, "position")
    shape, width = batch.beside("weight", weight).shape, batch.shape[-1]
    if len(shape) != 2 or shape[0] == 0 or shape[1] != width:
        raise ValueError(
            f"weight must have shape [vocabulary, {width}] to go with hidden, got {list(shape)}"
        )
    if bias is not None and batch.beside("bias", bias).shape != shape[:1]:
        raise ValueError(f"bias must have shape [{shape[0]}], got {list(bias.shape)}")
    kind, dtype = "cpu" if hidden.is_cpu else batch.device.type, hidden.dtype
    # As in F.linear, autocast leaves float64 alone.
    if kind != "meta" and torch.is_autocast_enabled(kind) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    return _temperature(temperature), dtype


def exact_kl(
    logits: Tensor,
    ref_logits: Tensor,
    mask: Tensor | None,
    temperature: float,
    reduction: str,
    normalizer: Tensor | float | None,
) -> tuple[float, Loss]:
    """Returns the temperature, and the call that reduces the positions' KL, at least 1-d."""
    batch = _positions("logits", logits, mask)
    batch.per_token("ref_logits", ref_logits)
    _not_swapped("logits", logits, ref_logits)
    mask = mask if mask is None or mask.dim() else mask[None]
    reducing = Loss("masked_reduce", (), (), mask, None, *_reduction(batch, reduction, normalizer))
    return _temperature(temperature), reducing
