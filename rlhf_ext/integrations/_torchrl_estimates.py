"""TorchRL's GAE and V-trace estimates, with its signatures."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext import reverse_scan, rollout_gae, vtrace
from rlhf_ext._torch_private import is_transformed
from rlhf_ext.integrations._serving import require, require_ordinary, require_wide, wants_gradient


def _check(value: Tensor, next_value: Tensor, reward: Tensor, *flags: Tensor) -> None:
    # Reading a number from a GPU waits for it, which a CUDA graph cannot do.
    capturing = reward.is_cuda and torch.cuda.is_current_stream_capturing()
    require(not capturing, "a CUDA graph is being captured")
    require(not is_transformed(), "it runs under torch.func")
    require_ordinary(reward, value, next_value, *flags)
    require(require_wide(reward, value) == value.dtype == next_value.dtype, "the dtypes differ")
    require(all(flag.dtype == torch.bool for flag in flags), "a flag is not bool")
    alike = all(x.shape == reward.shape for x in (value, next_value, *flags))
    require(alike and reward.dim() >= 2, "the shapes differ, or have one axis")


def _discount(discount: Any, value: Tensor) -> Any:
    """A discount as the ops take it: a number, or a tensor like `value`."""
    if not torch.is_tensor(discount):
        return discount
    require_ordinary(value, discount)
    if discount.dim() == 0:
        return discount.item()
    fits = discount.shape == value.shape and torch.result_type(discount, value) == value.dtype
    require(fits, "a discount is neither one number nor like the values")
    return discount


def gae(
    gamma: Any,
    lmbda: Any,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    terminated = done if terminated is None else terminated
    _check(state_value, next_state_value, reward, done, terminated)
    discounts = {"gamma": _discount(gamma, state_value), "lam": _discount(lmbda, state_value)}
    # TorchRL cuts the trace at `done` alone, even should `terminated` be set without it.
    following = next_state_value.masked_fill(terminated, 0)
    if wants_gradient(*filter(torch.is_tensor, (gamma, lmbda)), state_value, following, reward):
        errors, factors = reward + gamma * following - state_value, ~done * gamma * lmbda
        advantages = reverse_scan(errors, factors, dim=time_dim)
        return advantages, advantages + state_value
    steps = reward, state_value, following, terminated & done, done
    return rollout_gae(*steps, dim=time_dim, **discounts)


def v_trace(
    gamma: Any,
    log_pi: Tensor,
    log_mu: Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rho_thresh: Any = 1.0,
    c_thresh: Any = 1.0,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    terminated = done if terminated is None else terminated
    _check(state_value, next_state_value, reward, done, terminated)
    log_ratios, discount = log_pi - log_mu, _discount(gamma, state_value)
    fits = log_ratios.shape == reward.shape and log_ratios.dtype == state_value.dtype
    require(fits, "the log-probs are not like the values")
    limits = [x for x in (rho_thresh, c_thresh) if torch.is_tensor(x)]
    plain = not wants_gradient(*limits) and all(x.numel() == 1 for x in limits)
    require(plain, "a threshold is not a plain number")
    max_rho, max_c, ratios = float(rho_thresh), float(c_thresh), log_ratios.exp()

    def weighted_errors(following: Tensor) -> Tensor:
        errors = reward + gamma * following.masked_fill(terminated, 0) - state_value
        return ratios.clamp(max=max_rho) * errors

    given = filter(torch.is_tensor, (gamma, ratios, state_value, next_state_value, reward))
    if wants_gradient(*given):
        factors = ~done * gamma * ratios.clamp(max=max_c)
        targets = state_value + reverse_scan(
            weighted_errors(next_state_value), factors, dim=time_dim
        )
    else:
        following = next_state_value.masked_fill(terminated, 0)
        steps = reward, state_value, following, log_ratios, terminated & done, done
        targets = vtrace(*steps, dim=time_dim, gamma=discount, max_rho=max_rho, max_c=max_c)[1]
    # Within an episode, TorchRL's advantage looks to the next target and not to the next value.
    later = targets.narrow(time_dim, 1, targets.shape[time_dim] - 1)
    later = torch.cat([later, next_state_value.narrow(time_dim, -1, 1)], time_dim)
    return weighted_errors(torch.where(done, next_state_value, later)), targets
