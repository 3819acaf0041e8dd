"""Ops over the vocabulary, from logits: log-probs, entropy and divergences."""

from rlhf_ext.ops.vocabulary._divergence import (
    Divergence,
    check_divergence,
    exact_kl,
    token_divergence,
)
from rlhf_ext.ops.vocabulary._formula import (
    Formula,
    Gradients,
    Partial,
    outcome_of,
    over_logits,
    split,
)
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
