"""verl's log-probs, from logits and from hidden states."""

import os
import sys
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from rlhf_ext.integrations._probes import verl as cases
from rlhf_ext.integrations._serving import (
    require,
    require_ordinary,
    require_tokens,
    softmax_dtype,
)
from rlhf_ext.integrations._verl.theirs import FUNCTIONAL, FUSED, HOST

_IGNORED = -100  # The label that FlashAttention's kernel gives 0.


@HOST.replaces(f"{FUNCTIONAL}:logprobs_from_logits", cases.logprobs)
def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """Computes the log-probs of `labels`.

    It behaves like FlashAttention's kernel where verl would use that, and else like `log_softmax`.
    """
    require_tokens(logits, labels)
    off = os.environ.get("VERL_DISABLE_FLASH_ATTN_CE") == "1"
    if off or not sys.modules[FUNCTIONAL].FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE:
        return rlhf_ext.token_logprobs(logits, labels).to(softmax_dtype(logits))
    # That kernel gives float32, ignores a label of -100, and may overwrite the logits.
    compute = rlhf_ext.ops.overwriting_logprobs if inplace_backward else rlhf_ext.token_logprobs
    return compute(logits, labels, labels != _IGNORED).float()


@HOST.replaces(
    f"{FUSED}:FusedLinearForPPO.forward",
    cases.fused,
    options=("chunk_size", "impl_backend"),
    optional=True,
)
def fused_forward(
    self: Any,
    hidden_states: Tensor,
    vocab_weights: Tensor,
    input_ids: Tensor,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The log-probs and entropy of `FusedLinearForPPO`."""
    fused = sys.modules[FUSED]
    require(getattr(self, "impl_backend", "torch") == "torch", "another back end was asked for")
    require_ordinary(hidden_states, vocab_weights, input_ids)
    require(hidden_states.dim() == input_ids.dim() + 1 in (2, 3), "there is not one id a position")
    require(hidden_states.dtype != torch.float64, "the inputs are float64")
    ids = input_ids.long()
    if getattr(fused, "_FLASH_ATTN_CROSS_ENTROPY_AVAILABLE", False):
        # With several ids a position, -1 gives 0 and leaves the entropy as it is.
        ids = ids.masked_fill(ids == _IGNORED, -1).unsqueeze(-1)
    logprobs, entropy = rlhf_ext.linear_logprobs_and_entropy(
        hidden_states, vocab_weights, ids, temperature=temperature, allow_sync=True
    )
    return logprobs.view_as(entropy), entropy.to(hidden_states.dtype)
