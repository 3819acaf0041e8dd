"""Ops over the vocabulary, from logits: log-probs, entropy and the exact KL."""

from rlhf_ext.ops.vocabulary._exact_kl import exact_kl
from rlhf_ext.ops.vocabulary._formula import Formula, Gradients, Partial, split
from rlhf_ext.ops.vocabulary._logprobs import (
    LogProbs,
    overwriting_logprobs,
    token_logprobs,
    token_logprobs_and_entropy,
)
from rlhf_ext.ops.vocabulary._plain import select
from rlhf_ext.ops.vocabulary._shards import (
    Shard,
    check_shard,
    check_sharded_ids,
    is_dtensor,
    replicated,
    shared,
    unsharded,
)
from rlhf_ext.ops.vocabulary._targets import (
    PADDING,
    check_positions,
    check_softmax,
    check_targets,
    named_ids,
)
