"""Advantages and returns. They are training targets, and never require grad."""

from torch import Tensor

from rlhf_ext import _backend, _checks, reference
from rlhf_ext._arguments import result_dtype
from rlhf_ext.reference._advantages import checked_gae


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
        cu_seqlens: `[S + 1]` row offsets. Token tensors are then `[N]`, per-row ones `[S]`.

    Returns:
        `(advantages, returns)`, both like `rewards`.
    """
    options = _checks.gae(
        rewards, values, mask, gamma, lam, truncated, bootstrap_values, cu_seqlens
    )
    run = _backend.ops.gae if _backend.serves(rewards) else checked_gae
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
    """The `returns` of `gae` with the same arguments, without writing the advantages."""
    options = _checks.gae(
        rewards, values, mask, gamma, lam, truncated, bootstrap_values, cu_seqlens
    )
    arguments = (rewards, values, mask, cu_seqlens, truncated, bootstrap_values, *options)
    if _backend.serves(rewards):
        return _backend.ops.lambda_returns(*arguments)
    return checked_gae(*arguments)[1]


def discounted_returns(
    rewards: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`returns[t] = rewards[t] + gamma * returns[n]`, with n the next unmasked position.

    The arguments are as in `gae`.
    """
    gamma = _checks.discounted_returns(rewards, mask, gamma, cu_seqlens)
    if _backend.serves(rewards):
        return _backend.ops.discounted_returns(rewards, mask, cu_seqlens, gamma)
    return reference.discounted_returns(rewards, mask, gamma=gamma, cu_seqlens=cu_seqlens)


def rollout_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor | None = None,
    *,
    dim: int,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation over a buffer with many episodes along `dim`.

        delta[t]      = rewards[t] + (0 if terminated[t] else gamma * next_values[t]) - values[t]
        advantages[t] = delta[t] + gamma * lam * advantages[t + 1]

    The second term is left out where `terminated[t]` or `truncated[t]`, and at the last step.

    Args:
        rewards: `[T, N]`, `[N, T]` or with more axes; the reward of the transition made at t.
        values: like `rewards`, the value of the state at t.
        next_values: like `rewards`, the value of the state that the transition led to (at a
            truncated step, of the final observation). Or, with no `truncated`, that shape without
            `dim`: the value after the last step, the others being `values[t + 1]`.
        terminated: like `rewards`, as Gymnasium's `step` returns it.
        truncated: likewise.
        dim: the time axis.
        gamma: the discount, in [0, 1].
        lam: in [0, 1].

    Returns:
        `(advantages, returns)`, both like `rewards`.
    """
    tensors = (rewards, values, next_values, terminated, truncated)
    dim, gamma, lam = _checks.rollout_gae(*tensors, dim, gamma, lam)
    if _backend.serves(rewards):
        return _backend.ops.rollout_gae(*tensors, dim, gamma, lam)
    return reference.rollout_gae(*tensors, dim=dim, gamma=gamma, lam=lam)


def _like(rewards: Tensor, *others: Tensor | None) -> Tensor:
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
    return _like(rewards, values, bootstrap_values, lams)


@_backend.fake("gae")
def _(*arguments: Tensor) -> tuple[Tensor, Tensor]:
    returns = _fake_returns(*arguments)  # type: ignore[arg-type]
    return _like(returns), returns


@_backend.fake("discounted_returns")
def _(rewards: Tensor, *rest: object) -> Tensor:
    return _like(rewards)


@_backend.fake("rollout_gae")
def _(rewards: Tensor, values: Tensor, next_values: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return _like(rewards, values, next_values), _like(rewards, values, next_values)
