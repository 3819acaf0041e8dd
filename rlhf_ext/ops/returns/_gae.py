"""Advantages and returns of one response a row. They are targets, and never require grad."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import FLAG, Batch, number, result_dtype
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._rows import Rows, nan_unless, scan_with_cuts, widest


def gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    lam: float | Tensor = 0.95,
    truncated: Tensor | None = None,
    bootstrap_values: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation, with one episode (a response) per row.

    From Schulman et al. 2016, "High-Dimensional Continuous Control Using Generalized Advantage
    Estimation".

    With n the next unmasked position after t:

        delta[t]      = rewards[t] + gamma * values[n] - values[t]
        advantages[t] = delta[t] + gamma * lam * advantages[n]
        returns[t]    = advantages[t] + values[t]

    After a row's last unmasked token the advantage is 0, and the value is 0 if the response ended,
    or `bootstrap_values[row]` if it was cut off.

    Args:
        rewards: `[..., T]`, the reward for each token.
        values: `[..., T]`, the value of the state *before* each token.
        mask: `[..., T]`. Masked tokens are skipped with no discount, and their results are 0.
        gamma: the discount, in [0, 1].
        lam: in [0, 1]; a number, or a tensor `[...]` with one per row.
        truncated: `[...]`, the rows cut off at the length limit. Needs `bootstrap_values`.
        bootstrap_values: `[...]`, the value after the last token. Used only where `truncated`.
        cu_seqlens: `[S + 1]` row offsets. Token tensors are then `[N]` or `[1, N]`, and
            per-row ones `[S]`.

    Returns:
        `(advantages, returns)`, both like `rewards`.
    """
    options = _check_gae(rewards, values, mask, gamma, lam, truncated, bootstrap_values, cu_seqlens)
    run = _backend.ops.gae if serves(rewards, False) else _plain_gae
    return run(rewards, values, mask, cu_seqlens, truncated, bootstrap_values, *options)


def lambda_returns(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    lam: float | Tensor = 0.95,
    truncated: Tensor | None = None,
    bootstrap_values: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """The lambda-returns of TD(lambda) (Sutton 1988): the critic's targets.

    They are the `returns` of `gae` with the same arguments, without writing the advantages.
    """
    options = _check_gae(rewards, values, mask, gamma, lam, truncated, bootstrap_values, cu_seqlens)
    arguments = (rewards, values, mask, cu_seqlens, truncated, bootstrap_values, *options)
    return (
        _backend.ops.lambda_returns(*arguments)
        if serves(rewards, False)
        else _plain_gae(*arguments)[1]
    )


def discounted_returns(
    rewards: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """The discounted sum of the rewards from each token on, as REINFORCE (Williams 1992) uses.

    `returns[t] = rewards[t] + gamma * returns[n]`, with n the next unmasked position. The
    arguments are as in `gae`.
    """
    Batch("rewards", rewards, cu_seqlens).mask(mask)
    gamma = number("gamma", gamma, 0, 1)
    if serves(rewards, False):
        return _backend.ops.discounted_returns(rewards, mask, cu_seqlens, gamma)
    no_critic = torch.zeros_like(rewards)
    return _plain_gae(rewards, no_critic, mask, cu_seqlens, None, None, gamma, None, 1.0)[1]


def _check_gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None,
    gamma: float,
    lam: float | Tensor,
    truncated: Tensor | None,
    bootstrap_values: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[float, Tensor | None, float]:
    """Checks the arguments. Returns gamma, the per-row lam if there is one, and otherwise lam."""
    batch = Batch("rewards", rewards, cu_seqlens)
    batch.per_token("values", values)
    batch.mask(mask)
    if (truncated is None) != (bootstrap_values is None):
        given = "bootstrap_values" if truncated is None else "truncated"
        raise ArgumentValueError(
            f"truncated and bootstrap_values must come together, got only {given}"
        )
    if truncated is not None:
        batch.per_row("truncated", truncated, FLAG)
        batch.per_row("bootstrap_values", bootstrap_values)
    gamma = number("gamma", gamma, 0, 1)
    if isinstance(lam, Tensor):
        batch.per_row("lam", lam)
        return gamma, lam, 1.0
    return gamma, None, number("lam", lam, 0, 1)


@torch.no_grad()
def _plain_gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    truncated: Tensor | None,
    bootstrap_values: Tensor | None,
    gamma: float,
    lams: Tensor | None,
    lam: float,
) -> tuple[Tensor, Tensor]:
    dtype = result_dtype(rewards, values, bootstrap_values, lams)
    wide = widest(rewards, dtype)
    rewards, values = rewards.to(wide), values.to(wide)
    rows = Rows(rewards, mask, cu_seqlens)
    successor, last = rows.successors()

    after: Tensor | int = 0
    if truncated is not None and bootstrap_values is not None:
        after = rows.spread(torch.where(truncated.bool(), bootstrap_values.to(wide), 0))
    next_values = torch.where(last, after, F.pad(values, (0, 1)).gather(-1, successor))
    delta = td_errors(rewards, values, next_values, gamma)

    decay = torch.full_like(delta, gamma * lam)
    if lams is not None:
        validity = nan_unless(
            (lams >= 0) & (lams <= 1), lambda: f"lam must be in [0, 1], got {lams}"
        )
        decay = decay * rows.spread(lams.to(wide))
        delta = delta * rows.spread(validity)
    advantages = scan_with_cuts(rows.select(delta), torch.where(rows.keep, decay, 1), last)
    return (
        rows.select(advantages).to(dtype) * rows.validity,
        rows.select(advantages + values).to(dtype) * rows.validity,
    )


def td_errors(
    rewards: Tensor, values: Tensor, next_values: Tensor, gamma: float | Tensor
) -> Tensor:
    """The TD errors, `rewards + gamma * next_values - values`."""
    # Values are subtracted first, so that large ones cancel exactly on a device without float64.
    return rewards + gamma * (next_values - values) - (1 - gamma) * values


def empty_result(rewards: Tensor, *others: Tensor | None) -> Tensor:
    """An unwritten result of a scan over these inputs."""
    return rewards.new_empty(rewards.shape, dtype=result_dtype(rewards, *others))


@_backend.fake("lambda_returns")
def _fake_returns(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    truncated: Tensor | None,
    bootstrap_values: Tensor | None,
    gamma: float,
    lams: Tensor | None,
    lam: float,
) -> Tensor:
    return empty_result(rewards, values, bootstrap_values, lams)


@_backend.fake("gae")
def _(*arguments: Tensor) -> tuple[Tensor, Tensor]:
    returns = _fake_returns(*arguments)  # type: ignore[arg-type]
    return empty_result(returns), returns


@_backend.fake("discounted_returns")
def _(rewards: Tensor, *rest: object) -> Tensor:
    return empty_result(rewards)
