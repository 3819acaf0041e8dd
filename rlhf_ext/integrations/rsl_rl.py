"""rsl_rl's PPO, for `algorithm.class_name = "rlhf_ext.integrations.rsl_rl:PPO"`."""

from typing import Any

import torch

from rlhf_ext import rollout_gae
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._probes import rollouts as _cases
from rlhf_ext.integrations._serving import require, require_plain, require_wide

__all__ = ["PPO"]

_HOST, _THEIRS = Host("rsl_rl", "rsl-rl-lib", "6.1.0"), "rsl_rl.algorithms:PPO"
_Base = _HOST.find(_THEIRS)
_OPTIONS = ("storage", "critic", "gamma", "lam", "normalize_advantage_per_mini_batch")


class PPO(_Base):  # type: ignore[misc, valid-type]
    """rsl_rl's `PPO`, with the advantages and returns from one kernel."""

    @_HOST.replaces(f"{_THEIRS}.compute_returns", _cases.rsl_rl, options=_OPTIONS)
    @torch.no_grad()
    def compute_returns(self, obs: Any) -> None:
        storage = self.storage
        require_plain(storage.values, storage.rewards)
        require_wide(storage.values)
        # Before the critic runs: it may be stochastic, and must then not run twice.
        require(0 <= self.gamma <= 1 and 0 <= self.lam <= 1, "gamma or lam is outside [0, 1]")
        remembered = self.critic.get_hidden_state()
        last_values = self.critic(obs)
        self.critic.reset(hidden_state=remembered)  # A recurrent one will see `obs` again.

        # Time limits are already in the rewards.
        steps = (storage.rewards, storage.values, last_values, storage.dones)
        advantages, returns = rollout_gae(*steps, dim=0, gamma=self.gamma, lam=self.lam)
        storage.returns.copy_(returns)
        if not self.normalize_advantage_per_mini_batch and advantages.numel() > 1:
            # Not `whiten`, whose epsilon goes under the root.
            spread = advantages.std()
            advantages.sub_(advantages.mean()).div_(spread + 1e-8)
        storage.advantages = advantages


_HOST.verify()
