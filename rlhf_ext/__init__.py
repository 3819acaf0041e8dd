"""C++ and CUDA kernels for RL fine-tuning of language models."""

from rlhf_ext import reference
from rlhf_ext._adaptive_kl import AdaptiveKL
from rlhf_ext._version import __version__
from rlhf_ext.ops._advantages import discounted_returns, gae, lambda_returns, rollout_gae
from rlhf_ext.ops._kl_rewards import kl_rewards
from rlhf_ext.ops._linear import linear_logprobs, linear_logprobs_and_entropy
from rlhf_ext.ops._losses import masked_kl, masked_reduce, ppo_loss, value_loss
from rlhf_ext.ops._vocabulary import exact_kl, token_logprobs, token_logprobs_and_entropy
from rlhf_ext.ops._whiten import whiten

__all__ = [
    "AdaptiveKL",
    "__version__",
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
    "reference",
    "rollout_gae",
    "token_logprobs",
    "token_logprobs_and_entropy",
    "value_loss",
    "whiten",
]
