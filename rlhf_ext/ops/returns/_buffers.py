"""Advantages and returns over a buffer of many episodes. They never require grad."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import FLAG, Batch, number, result_dtype
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext._torch_private import is_transformed
from rlhf_ext.ops._rows import following, nan_unless, scan_with_cuts, widest
from rlhf_ext.ops.returns._gae import empty_result, td_errors

_NO_RATIOS = (None, 1.0, 1.0, 1.0)  # The last arguments of the compiled vtrace that make it GAE.
_warned_of_fractions = False


def rollout_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor | None = None,
    *,
    dim: int,
    gamma: float | Tensor = 0.99,
    lam: float | Tensor = 0.95,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al. 2016) over many episodes along `dim`.

        delta[t]      = rewards[t] + (0 if terminated[t] else gamma * next_values[t]) - values[t]
        advantages[t] = delta[t] + gamma * lam * advantages[t + 1]

    The second term is left out where `terminated[t]` or `truncated[t]`, and at the last step.

    Args:
        rewards: `[T, N]`, `[N, T]` or with more axes; the reward of the transition made at t.
        values: like `rewards`, the value of the state at t.
        next_values: like `rewards`, the value of the state that the transition led to (at a
            truncated step, of the final observation). Or, with no `truncated`, that shape without
            `dim`: the value after the last step, the others being `values[t + 1]`.
        terminated: like `rewards`, as Gymnasium's `step` returns it. Non-zero is true.
        truncated: likewise.
        dim: the time axis.
        gamma: the discount, in [0, 1]; a number, or a tensor like `rewards`. A world model's
            probability of going on belongs here, as a factor.
        lam: likewise.

    Returns:
        `(advantages, returns)`, both like `rewards`.
    """
    batch = Batch("rewards", rewards)
    dim = _check_buffer(batch, values, next_values, terminated, truncated, dim)
    compiled = serves(rewards, False)
    if compiled and not isinstance(gamma, Tensor) and not isinstance(lam, Tensor):
        numbers = number("gamma", gamma, 0, 1), number("lam", lam, 0, 1)
        op = _backend.ops.rollout_gae
        return op(rewards, values, next_values, terminated, truncated, dim, *numbers)
    buffer = rewards, values, _at_every_step(values, next_values, dim), terminated, truncated
    run: Any = _backend.ops.vtrace if compiled else _plain_vtrace
    return run(*buffer, dim, *_check_discounts(batch, gamma, lam), *_NO_RATIOS)


def vtrace(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    log_ratios: Tensor,
    terminated: Tensor,
    truncated: Tensor | None = None,
    *,
    dim: int,
    gamma: float | Tensor = 0.99,
    lam: float | Tensor = 1.0,
    max_rho: float = 1.0,
    max_c: float = 1.0,
    max_advantage_rho: float | None = None,
) -> tuple[Tensor, Tensor]:
    """V-trace: advantages and value targets from the steps of an older policy.

    From Espeholt et al. 2018, "IMPALA". With `delta` as in `rollout_gae`, `rho = exp(log_ratios)`,
    and `trace[t] = gamma * lam * z[t + 1]`, or 0 where either flag is set and at the last step:

        z[t]          = min(rho, max_rho) * delta[t] + min(rho, max_c) * trace[t]
        returns[t]    = values[t] + z[t]
        advantages[t] = min(rho, max_advantage_rho) * (delta[t] + trace[t])

    Args:
        log_ratios: like `rewards`; each action's log-prob under the policy being trained, minus
            that under the one that acted.
        max_rho: above 0.
        max_c: at least 0.
        max_advantage_rho: above 0. It defaults to `max_rho`.
        The others: as in `rollout_gae`.

    Returns:
        `(advantages, returns)`, both like `rewards`.
    """
    batch = Batch("rewards", rewards)
    dim = _check_buffer(batch, values, next_values, terminated, truncated, dim)
    batch.per_token("log_ratios", log_ratios)
    max_rho = _cap("max_rho", max_rho)
    last = max_rho if max_advantage_rho is None else _cap("max_advantage_rho", max_advantage_rho)
    ratios = log_ratios, max_rho, number("max_c", max_c, 0), last
    buffer = rewards, values, _at_every_step(values, next_values, dim), terminated, truncated
    run: Any = _backend.ops.vtrace if serves(rewards, False) else _plain_vtrace
    return run(*buffer, dim, *_check_discounts(batch, gamma, lam), *ratios)


def _cap(name: str, value: float) -> float:
    if number(name, value, -math.inf) <= 0:
        raise ArgumentValueError(f"{name} must be above 0, got {value}")
    return float(value)


def _check_buffer(
    batch: Batch,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor | None,
    dim: int,
) -> int:
    """Checks the tensors. Returns `dim` as a non-negative index."""
    dim = batch.axis(dim)
    batch.per_token("values", values)
    batch.per_token("terminated", terminated, FLAG)
    if truncated is not None:
        batch.per_token("truncated", truncated, FLAG)
    shape = batch.beside("next_values", next_values).shape
    if len(shape) != len(batch.shape) or shape != batch.shape:
        short = batch.shape[:dim] + batch.shape[dim + 1 :]
        if shape != short:
            raise ArgumentValueError(
                f"next_values must have the shape of rewards, {list(batch.shape)}, or that shape "
                f"without dim {dim}, {list(short)}, got {list(shape)}"
            )
        if truncated is not None:
            raise ArgumentValueError(
                f"with truncated, next_values must have the shape of rewards, {list(batch.shape)}, "
                f"got {list(shape)}: that form cannot hold the value of a truncated episode's "
                "final observation"
            )
    if terminated.is_floating_point() and _is_readable(terminated):
        _warn_of_fractions(terminated)
    return dim


def _is_readable(x: Tensor) -> bool:
    """Whether `x` has values that can be looked at without a wait."""
    plain = _backend.on_host(x) and _backend.has_values(x)
    return plain and not is_transformed() and x.numel() > 0


def _warn_of_fractions(terminated: Tensor) -> None:
    """Warns once if the flags look like probabilities. It reads only the first and the last."""
    global _warned_of_fractions
    corners = (terminated[(end,) * terminated.dim()].item() for end in (0, -1))
    if not _warned_of_fractions and any(0 < x < 1 for x in corners):
        _warned_of_fractions = True
        warnings.warn(
            "terminated holds fractions, and every one that is not 0 ends its episode. For a "
            "probability of ending, pass a gamma for each step: gamma=0.99 * (1 - probability).",
            RuntimeWarning,
            stacklevel=5 if _backend.thread.plain else 4,  # A twin wraps the op.
        )


def _check_discounts(batch: Batch, gamma: float | Tensor, lam: float | Tensor) -> tuple[Any, ...]:
    """Returns gamma and lam as numbers and then as tensors, with 1 or None for the unused form."""

    def split(name: str, x: float | Tensor) -> tuple[float, Tensor | None]:
        if not isinstance(x, Tensor):
            return number(name, x, 0, 1), None
        batch.per_token(name, x)
        if _is_readable(x):
            low, high = (end.item() for end in x.aminmax())
            number(name, high if low >= 0 else low, 0, 1)
        return 1.0, x

    (gamma, gammas), (lam, lams) = split("gamma", gamma), split("lam", lam)
    return gamma, lam, gammas, lams


def _at_every_step(values: Tensor, next_values: Tensor, dim: int) -> Tensor:
    """`next_values` in the shape of `values`, if it came as those after the last step alone."""
    if next_values.dim() == values.dim():
        return next_values
    # A 0-d tensor has no say in the results' dtype.
    last = next_values if next_values.dim() else next_values.to(result_dtype(values))
    return torch.cat([values, last.unsqueeze(dim)], dim).narrow(dim, 1, values.shape[dim])


@torch.no_grad()
def _plain_vtrace(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor | None,
    dim: int,
    gamma: Any,
    lam: Any,
    gammas: Tensor | None,
    lams: Tensor | None,
    log_ratios: Tensor | None,
    *caps: float,
) -> tuple[Tensor, Tensor]:
    dtype = result_dtype(rewards, values, next_values, gammas, lams, log_ratios)
    wide = widest(rewards, dtype)
    values = values.to(wide)
    gamma = torch.full_like(values, gamma) if gammas is None else gammas.to(wide)
    lam = torch.full_like(values, lam) if lams is None else lams.to(wide)
    ended = terminated.bool()
    cut = ended if truncated is None else ended | truncated.bool()
    if gammas is not None or lams is not None or log_ratios is not None:
        ended, cut = ended | (gamma == 0), cut | (gamma == 0) | (lam == 0)
    delta = td_errors(rewards.to(wide), values, torch.where(ended, 0, next_values.to(wide)), gamma)
    if gammas is not None or lams is not None:
        ok = (gamma >= 0) & (gamma <= 1) & (lam >= 0) & (lam <= 1)
        delta = delta * nan_unless(ok, lambda: "gamma and lam must be in [0, 1]")

    delta, decay, cut = (x.movedim(dim, -1) for x in (delta, gamma * lam, cut))
    if log_ratios is None:
        advantages = z = scan_with_cuts(delta, decay, cut)
    else:
        rho = log_ratios.to(wide).movedim(dim, -1).exp()
        delta_weight, trace_weight, advantage_weight = (rho.clamp(max=cap) for cap in caps)
        z = scan_with_cuts(delta_weight * delta, trace_weight * decay, cut)
        advantages = advantage_weight * (delta + torch.where(cut, 0, decay * following(z, 1, 0)))
    advantages, returns = advantages.movedim(-1, dim), values + z.movedim(-1, dim)
    return advantages.to(dtype).contiguous(), returns.to(dtype).contiguous()


@_backend.fake("rollout_gae")
@_backend.fake("vtrace")
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    reals = *arguments[:3], *arguments[8:11]
    return empty_result(*reals), empty_result(*reals)
