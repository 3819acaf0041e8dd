"""The ops, with one module for each family. Import them from `rlhf_ext` itself.

Each module holds an op's public function, its checks, its plain-PyTorch version, its fake kernel
and its autograd. What `__all__` lists here is public, in `rlhf_ext` and in `rlhf_ext.reference`.
"""

from rlhf_ext.ops import _logits, _overwriting, _reduction
from rlhf_ext.ops._advantages import discounted_returns, gae, lambda_returns
from rlhf_ext.ops._cispo_loss import cispo_loss
from rlhf_ext.ops._dppo_loss import dppo_loss
from rlhf_ext.ops._exact_kl import exact_kl
from rlhf_ext.ops._groups import group_advantages
from rlhf_ext.ops._importance_weights import importance_weights
from rlhf_ext.ops._kl import masked_kl
from rlhf_ext.ops._kl_rewards import kl_rewards
from rlhf_ext.ops._linear import linear_logprobs, linear_logprobs_and_entropy
from rlhf_ext.ops._ppo_loss import gspo_loss, ppo_loss
from rlhf_ext.ops._reduction import masked_reduce
from rlhf_ext.ops._reverse_scan import reverse_scan
from rlhf_ext.ops._rollouts import rollout_gae, vtrace
from rlhf_ext.ops._sapo_loss import sapo_loss
from rlhf_ext.ops._value_loss import value_loss
from rlhf_ext.ops._vocabulary import token_logprobs, token_logprobs_and_entropy
from rlhf_ext.ops._whiten import whiten

__all__ = [
    "cispo_loss",
    "discounted_returns",
    "dppo_loss",
    "exact_kl",
    "gae",
    "group_advantages",
    "gspo_loss",
    "importance_weights",
    "kl_rewards",
    "lambda_returns",
    "linear_logprobs",
    "linear_logprobs_and_entropy",
    "masked_kl",
    "masked_reduce",
    "ppo_loss",
    "reverse_scan",
    "rollout_gae",
    "sapo_loss",
    "token_logprobs",
    "token_logprobs_and_entropy",
    "value_loss",
    "vtrace",
    "whiten",
]

# For the trainer, the benchmarks and the adapters.
_logits_function = _logits.logits_function
_LOSSES = _reduction.LOSSES
_overwriting_logprobs = _overwriting.overwriting_logprobs
