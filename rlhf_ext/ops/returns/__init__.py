"""The targets of RL: rewards, advantages and returns."""

from rlhf_ext.ops.returns._buffers import rollout_gae, vtrace
from rlhf_ext.ops.returns._gae import discounted_returns, gae, lambda_returns
from rlhf_ext.ops.returns._groups import group_advantages
from rlhf_ext.ops.returns._kl_rewards import kl_rewards
from rlhf_ext.ops.returns._reverse_scan import reverse_scan
from rlhf_ext.ops.returns._whiten import whiten
