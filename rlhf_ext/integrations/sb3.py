"""Stable-Baselines3's rollout buffers, for `rollout_buffer_class=`."""

import importlib
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import rollout_gae
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._probe import Probe
from rlhf_ext.integrations._probes import rollouts as _cases
from rlhf_ext.integrations._serving import or_host

__all__ = ["DictRolloutBuffer", "RolloutBuffer"]

_BUFFERS, _METHOD = "stable_baselines3.common.buffers", "compute_returns_and_advantage"
_HOST = Host("stable_baselines3", "stable-baselines3", "2.9.2")
_THEIRS = _HOST.load({f"{_BUFFERS}:{name}.{_METHOD}": "7f4d4ef9" for name in __all__})
_buffers: Any = importlib.import_module(_BUFFERS)


@or_host(_THEIRS[f"RolloutBuffer.{_METHOD}"])
def _compute_returns_and_advantage(self: Any, last_values: Tensor, dones: Any) -> None:
    rewards, values, starts = map(
        torch.from_numpy, (self.rewards, self.values, self.episode_starts)
    )
    # A step ended its episode if the next one starts one. Time limits are already in the rewards.
    ended = torch.cat([starts[1:], torch.tensor(dones, dtype=starts.dtype).unsqueeze(0)])
    last = last_values.detach().cpu().flatten().to(values.dtype)
    advantages, returns = rollout_gae(
        rewards, values, last, ended, dim=0, gamma=self.gamma, lam=self.gae_lambda
    )
    self.advantages, self.returns = advantages.numpy(), returns.numpy()


_OPTIONS = "buffer_size gamma gae_lambda rewards values episode_starts advantages returns"
_HOST.verify(
    {
        name: Probe(_compute_returns_and_advantage, theirs, _cases.sb3, options=_OPTIONS.split())
        for name, theirs in _THEIRS.items()
    }
)


class RolloutBuffer(_buffers.RolloutBuffer):  # type: ignore[misc]
    """Stable-Baselines3's `RolloutBuffer`, with the advantages and returns from one kernel."""

    compute_returns_and_advantage = _compute_returns_and_advantage


class DictRolloutBuffer(_buffers.DictRolloutBuffer):  # type: ignore[misc]
    """The same as `RolloutBuffer`, for observations that are dictionaries."""

    compute_returns_and_advantage = _compute_returns_and_advantage
