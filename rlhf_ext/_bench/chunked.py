"""The fastest scans we can write in plain PyTorch.

They take masks with padding on the right, but not with holes.
"""

import functools
import math

import torch
from torch import Tensor

from rlhf_ext._bench import eager
from rlhf_ext._bench.eager import Pair, wide

_CHUNK = 32  # Of 16 to 128, the fastest on CPU.
_WIDE_ENOUGH = 1024  # With this many columns, a step's arithmetic outweighs its call overhead.


def _triangle(decay: float, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The matrix of `decay ** (i - j)` on and below the diagonal.

    Tiny entries are 0, as subnormals slow a CPU.
    """
    steps = torch.arange(size, device=device)
    powers = (decay ** (steps[:, None] - steps).clamp(min=0).double()).tril()
    return torch.where(powers > 1e-20, powers, 0).to(dtype)


_cached_triangle = functools.cache(_triangle)


def _discount(x: Tensor, decay: float) -> Tensor:
    """Solves `y[t] = x[t] + decay * y[t + 1]` by matrix products within chunks. Overwrites `x`."""
    rows, length = x.shape
    triangle = _triangle if torch.compiler.is_compiling() else _cached_triangle
    if length <= 2 * _CHUNK:
        return x @ triangle(decay, length, x.dtype, x.device)
    if length % _CHUNK:
        return _discount(torch.nn.functional.pad(x, (0, -length % _CHUNK)), decay)[:, :length]
    matrix = triangle(decay, _CHUNK, x.dtype, x.device)
    chunks = x.view(rows, -1, _CHUNK)
    # The chunks' first results obey the same recurrence. Each is handed to the chunk before.
    firsts = _discount(chunks @ matrix[:, 0].contiguous(), decay**_CHUNK)
    chunks[:, :-1, -1].add_(firsts[:, 1:], alpha=decay)
    return (chunks @ matrix).view(rows, length)


def _factor(mask: Tensor, dtype: torch.dtype) -> Tensor:
    # On CPU, bytes convert several times faster than bools.
    as_bytes = mask.dtype == torch.bool and not torch.compiler.is_compiling()
    return (mask.view(torch.uint8) if as_bytes else mask).to(dtype)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float, lam: float) -> Pair:
    values = wide(values)
    keep = _factor(mask, values.dtype)
    values = values * keep
    deltas = keep.mul_(rewards).sub_(values)
    deltas[:, :-1].add_(values[:, 1:], alpha=gamma)
    advantages = _discount(deltas, gamma * lam)
    return advantages, values.add_(advantages)


def lambda_returns(rewards: Tensor, values: Tensor, mask: Tensor, **discounts: float) -> Tensor:
    return gae(rewards, values, mask, **discounts)[1]


def discounted_returns(rewards: Tensor, mask: Tensor, *, gamma: float) -> Tensor:
    rewards = wide(rewards)
    return _discount(_factor(mask, rewards.dtype).mul_(rewards), gamma)


def _walk(deltas: Tensor, decays: Tensor) -> None:
    """Turns `deltas` into advantages, a step at a time along the first axis."""
    rows, factors = deltas.unbind(), decays.unbind()
    for t in reversed(range(len(rows) - 1)):
        rows[t].addcmul_(factors[t], rows[t + 1])


def rollout_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    dim: int,
    gamma: float,
    lam: float,
) -> Pair:
    """`rollout_gae` as a chunked scan. Time is the first axis, whatever `dim` says."""
    values = wide(values)
    alive = 1 - _factor(terminated, values.dtype)
    deltas = (rewards - values).addcmul_(alive, next_values, value=gamma)
    decays = alive.addcmul_(alive, _factor(truncated, values.dtype), value=-1).mul_(gamma * lam)
    _scan(deltas, decays)
    return deltas, deltas + values


def reverse_scan(terms: Tensor, factors: Tensor, *, dim: int) -> Tensor:
    return _scan(wide(terms).clone(), wide(factors).clone())


def vtrace(*buffer: Tensor, dim: int, gamma: float) -> Pair:
    return eager.vtrace(*buffer, dim=dim, gamma=gamma, scan=_scan)


def _scan(deltas: Tensor, decays: Tensor, dim: int = 0) -> Tensor:
    """`_walk` in two levels of short loops, where that is faster. Overwrites both arguments."""
    steps, columns = deltas.shape
    chunk = math.gcd(steps, _CHUNK)
    if columns >= _WIDE_ENOUGH or chunk in (1, steps):
        _walk(deltas, decays)
    else:
        # Scan all chunks at once, then their first steps, then add each to the chunk before.
        own, reach = (x.view(-1, chunk, columns) for x in (deltas, decays))
        rows, factors = own.unbind(1), reach.unbind(1)
        for t in reversed(range(chunk - 1)):
            rows[t].addcmul_(factors[t], rows[t + 1])
            factors[t].mul_(factors[t + 1])
        _walk(rows[0], factors[0])
        own[:-1, 1:].addcmul_(reach[:-1, 1:], own[1:, :1].clone())
    return deltas
