"""Cases for the trainers with environments: TorchRL, Stable-Baselines3 and rsl_rl."""

import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rlhf_ext.integrations._probe import Case

_STEPS, _ENVS = 9, 4


def _torchrl_steps() -> Iterator[Case]:
    shape = (_ENVS, _STEPS, 1)
    for time_dim, trained, per_step in itertools.product((-2, 0), (False, True), (False, True)):
        value, next_value, reward = (torch.randn(shape, requires_grad=trained) for _ in range(3))
        done, terminated = torch.rand(2, *shape) < 0.2
        yield {
            "gamma": 1 - 0.2 * torch.rand(shape if per_step else ()),
            "state_value": value,
            "next_state_value": next_value,
            "reward": reward,
            "done": done,
            "terminated": terminated,
            "time_dim": time_dim,
        }


def torchrl_gae() -> Iterator[Case]:
    return (case | {"lmbda": torch.tensor(0.8)} for case in _torchrl_steps())


def torchrl_vtrace() -> Iterator[Case]:
    for case in _torchrl_steps():
        log_pi, log_mu = -torch.rand(2, *case["reward"].shape)
        limits = {"rho_thresh": torch.tensor(1.2), "c_thresh": 0.9}
        yield case | limits | {"log_pi": log_pi, "log_mu": log_mu}


def sb3() -> Iterator[Case]:
    names = ("rewards", "values", "advantages", "returns")
    arrays = dict(zip(names, torch.randn(4, _STEPS, _ENVS).numpy(), strict=True))
    arrays["episode_starts"] = (torch.rand(_STEPS, _ENVS) < 0.2).float().numpy()
    yield {
        "self": SimpleNamespace(buffer_size=_STEPS, gamma=0.9, gae_lambda=0.8, **arrays),
        "last_values": torch.randn(_ENVS, 1),
        "dones": (torch.arange(_ENVS) % 2 == 0).numpy(),
    }


class _RecurrentCritic(SimpleNamespace):
    """As much of an rsl_rl model as `compute_returns` uses."""

    state: Any

    def __call__(self, obs: Tensor) -> Tensor:
        self.state = self.state + obs
        return self.state

    def get_hidden_state(self) -> Tensor:
        return self.state

    def reset(self, dones: None = None, hidden_state: Tensor | None = None) -> None:
        self.state = hidden_state


def rsl_rl() -> Iterator[Case]:
    for later, size in itertools.product((False, True), (1, 1e-7)):
        rewards, values, returns = size * torch.randn(3, _STEPS, _ENVS, 1)
        steps = {"rewards": rewards, "values": values, "returns": returns}
        dones = (torch.rand(_STEPS, _ENVS, 1) < 0.2).byte()
        algorithm = SimpleNamespace(
            storage=SimpleNamespace(**steps, dones=dones, num_transitions_per_env=_STEPS),
            critic=_RecurrentCritic(state=values[0]),
            gamma=0.9,
            lam=0.8,
            normalize_advantage_per_mini_batch=later,
        )
        yield {"self": algorithm, "obs": rewards[0]}
