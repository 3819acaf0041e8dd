"""The scans beside TorchRL's V-trace and its GAE with a discount for each step."""

import pytest
import torch
from torchrl.objectives.value import functional

import rlhf_ext


@pytest.fixture(params=[(50, 1), (4, 50, 1), (3, 40, 2)], ids=str)
def steps(request):
    """Rewards, values, next values, terminated and truncated. Time is the last axis but one."""
    torch.manual_seed(0)
    rewards, values, final = torch.randn(3, *request.param)
    terminated, truncated = torch.rand(2, *request.param) < 0.1
    following = torch.cat([values[..., 1:, :], final[..., :1, :]], -2)
    return rewards, values, final.where(terminated | truncated, following), terminated, truncated


def as_theirs(rewards, values, next_values, terminated, truncated):
    return values, next_values, rewards, terminated | truncated, terminated


@pytest.mark.parametrize(("max_rho", "max_c"), [(1.0, 1.0), (2.0, 0.7)])
def test_vtrace(steps, max_rho, max_c):
    new, old = -torch.rand(2, *steps[0].shape)
    expected = functional.vtrace_advantage_estimate(
        0.99, new, old, *as_theirs(*steps), max_rho, max_c
    )
    found = rlhf_ext.vtrace(*steps[:3], new - old, *steps[3:], dim=-2, max_rho=max_rho, max_c=max_c)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("per_step", ["gamma", "lam", "both"])
def test_gae_with_a_discount_for_each_step(steps, per_step):
    gamma, lam = 1 - 0.2 * torch.rand(2, *steps[0].shape)
    gamma, lam = 0.99 if per_step == "lam" else gamma, 0.95 if per_step == "gamma" else lam
    expected = functional.vec_generalized_advantage_estimate(gamma, lam, *as_theirs(*steps))
    found = rlhf_ext.rollout_gae(*steps, dim=-2, gamma=gamma, lam=lam)
    torch.testing.assert_close(found, expected)
