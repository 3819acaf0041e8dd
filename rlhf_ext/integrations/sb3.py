"""Stable-Baselines3's rollout buffers, for `rollout_buffer_class=`."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext import rollout_gae
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._probes import rollouts as _cases

__all__ = ["DictRolloutBuffer", "RolloutBuffer"]

_BUFFERS, _METHOD = "stable_baselines3.common.buffers", "compute_returns_and_advantage"
_HOST = Host("stable_baselines3", "stable-baselines3", "2.9.2")
_Flat, _Dict = (_HOST.find(f"{_BUFFERS}:{name}") for name in ("RolloutBuffer", "DictRolloutBuffer"))
_OPTIONS = "buffer_size gamma gae_lambda rewards values episode_starts advantages returns"


@_HOST.replaces(f"{_BUFFERS}:RolloutBuffer.{_METHOD}", _cases.sb3, options=_OPTIONS.split())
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


if getattr(_Dict, _METHOD) is not getattr(_Flat, _METHOD):
    raise _HOST.mismatch([f"DictRolloutBuffer.{_METHOD}"])
_HOST.verify()


class RolloutBuffer(_Flat):  # type: ignore[misc, valid-type]
    """Stable-Baselines3's `RolloutBuffer`, with the advantages and returns from one kernel."""

    compute_returns_and_advantage = _compute_returns_and_advantage


class DictRolloutBuffer(_Dict):  # type: ignore[misc, valid-type]
    """The same as `RolloutBuffer`, for observations that are dictionaries."""

    compute_returns_and_advantage = _compute_returns_and_advantage
