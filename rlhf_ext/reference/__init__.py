"""The ops in plain PyTorch, with the same signatures, checks and results.

They run on any device, and are what the compiled ops fall back to where there are no kernels. See
the function of the same name in `rlhf_ext` for what each computes.
"""

from rlhf_ext.reference._advantages import discounted_returns, gae, lambda_returns, rollout_gae
from rlhf_ext.reference._kl_rewards import kl_rewards
from rlhf_ext.reference._losses import masked_kl, masked_reduce, ppo_loss, value_loss
from rlhf_ext.reference._vocabulary import (
    exact_kl,
    linear_logprobs,
    linear_logprobs_and_entropy,
    token_logprobs,
    token_logprobs_and_entropy,
)
from rlhf_ext.reference._whiten import whiten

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
