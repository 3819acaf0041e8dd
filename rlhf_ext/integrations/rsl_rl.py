"""rsl_rl's PPO, for `algorithm.class_name = "rlhf_ext.integrations.rsl_rl:PPO"`."""

import importlib
from typing import Any

import torch

from rlhf_ext import rollout_gae
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._probe import Probe
from rlhf_ext.integrations._probes import rollouts as _cases
from rlhf_ext.integrations._serving import or_host, require, require_plain, require_wide

__all__ = ["PPO"]

_HOST, _METHOD = Host("rsl_rl", "rsl-rl-lib", "6.1.0"), "PPO.compute_returns"
_theirs = _HOST.load({f"rsl_rl.algorithms:{_METHOD}": "0b0cb1b4"})[_METHOD]
# A recurrent critic will see the last observation again. In 5.0, it remembers the first time.
_CRITIC_FORGETS = "get_hidden_state" in _theirs.__code__.co_names
_Base: Any = importlib.import_module("rsl_rl.algorithms").PPO


class PPO(_Base):  # type: ignore[misc]
    """rsl_rl's `PPO`, with the advantages and returns from one kernel."""

    @or_host(_theirs)
    @torch.no_grad()
    def compute_returns(self, obs: Any) -> None:
        storage = self.storage
        require_plain(storage.values, storage.rewards)
        require_wide(storage.values)
        # Before the critic runs: it may be stochastic, and must then not run twice.
        require(0 <= self.gamma <= 1 and 0 <= self.lam <= 1, "gamma or lam is outside [0, 1]")
        remembered = self.critic.get_hidden_state()
        last_values = self.critic(obs)
        if _CRITIC_FORGETS:
            self.critic.reset(hidden_state=remembered)

        # Time limits are already in the rewards.
        steps = (storage.rewards, storage.values, last_values, storage.dones)
        advantages, returns = rollout_gae(*steps, dim=0, gamma=self.gamma, lam=self.lam)
        storage.returns.copy_(returns)
        if not self.normalize_advantage_per_mini_batch and advantages.numel() > 1:
            # Not `whiten`, whose epsilon goes under the root.
            spread = advantages.std()
            advantages.sub_(advantages.mean()).div_(spread + 1e-8)
        storage.advantages = advantages


_OPTIONS = ("storage", "critic", "gamma", "lam", "normalize_advantage_per_mini_batch")
_HOST.verify({_METHOD: Probe(PPO.compute_returns, _theirs, _cases.rsl_rl, options=_OPTIONS)})
