"""The ops, in five families. Import them from `rlhf_ext` itself.

What `__all__` lists here is public, in `rlhf_ext` and in `rlhf_ext.reference`.
"""

from rlhf_ext.ops.decoding import WIDEST_HEAD as WIDEST_HEAD
from rlhf_ext.ops.decoding import decode_attention as decode_attention
from rlhf_ext.ops.decoding import few_rows_linear as few_rows_linear
from rlhf_ext.ops.decoding import sample_tokens
from rlhf_ext.ops.decoding import suits_few_rows as suits_few_rows
from rlhf_ext.ops.losses import LOSSES as LOSSES
from rlhf_ext.ops.losses import (
    cispo_loss,
    dppo_loss,
    gspo_loss,
    importance_weights,
    masked_kl,
    masked_reduce,
    ppo_loss,
    sapo_loss,
    value_loss,
)
from rlhf_ext.ops.output_layer import divergence_and_entropy as divergence_and_entropy
from rlhf_ext.ops.output_layer import (
    linear_divergence,
    linear_logprobs,
    linear_logprobs_and_entropy,
)
from rlhf_ext.ops.output_layer import logits_function as logits_function
from rlhf_ext.ops.output_layer import product_dtype as product_dtype
from rlhf_ext.ops.returns import (
    discounted_returns,
    gae,
    group_advantages,
    kl_rewards,
    lambda_returns,
    reverse_scan,
    rollout_gae,
    vtrace,
    whiten,
)
from rlhf_ext.ops.vocabulary import (
    exact_kl,
    token_divergence,
    token_logprobs,
    token_logprobs_and_entropy,
)
from rlhf_ext.ops.vocabulary import overwriting_logprobs as overwriting_logprobs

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
    "linear_divergence",
    "linear_logprobs",
    "linear_logprobs_and_entropy",
    "masked_kl",
    "masked_reduce",
    "ppo_loss",
    "reverse_scan",
    "rollout_gae",
    "sample_tokens",
    "sapo_loss",
    "token_divergence",
    "token_logprobs",
    "token_logprobs_and_entropy",
    "value_loss",
    "vtrace",
    "whiten",
]
