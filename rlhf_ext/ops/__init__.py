"""The ops, with one module for each family. Import them from `rlhf_ext` itself.

Each module holds an op's public function, its checks, its plain-PyTorch version, its fake kernel
and its autograd. What `__all__` lists here is public, in `rlhf_ext` and in `rlhf_ext.reference`.
"""

from rlhf_ext.ops import _overwriting, _reduction
from rlhf_ext.ops._advantages import discounted_returns, gae, lambda_returns, rollout_gae
from rlhf_ext.ops._exact_kl import exact_kl
from rlhf_ext.ops._kl import masked_kl
from rlhf_ext.ops._kl_rewards import kl_rewards
from rlhf_ext.ops._linear import linear_logprobs, linear_logprobs_and_entropy
from rlhf_ext.ops._ppo_loss import ppo_loss
from rlhf_ext.ops._reduction import masked_reduce
from rlhf_ext.ops._value_loss import value_loss
from rlhf_ext.ops._vocabulary import token_logprobs, token_logprobs_and_entropy
from rlhf_ext.ops._whiten import whiten

__all__ = [
    "discounted_returns",
    "exact_kl",
    "gae",
    "kl_rewards",
    "lambda_returns",
    "linear_logprobs",
    "linear_logprobs_and_entropy",
    "masked_kl",
    "masked_reduce",
    "ppo_loss",
    "rollout_gae",
    "token_logprobs",
    "token_logprobs_and_entropy",
    "value_loss",
    "whiten",
]

# For the benchmarks and the adapters.
_LOSSES = _reduction.LOSSES
_overwriting_logprobs = _overwriting.overwriting_logprobs
