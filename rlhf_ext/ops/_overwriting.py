"""Log-probs whose backward overwrites the logits with their gradient, to save the memory."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._autograd import save
from rlhf_ext.ops._vocabulary import check_token_logprobs, token_logprobs


def overwriting_logprobs(logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    """`token_logprobs`, with a backward that writes the gradient over the logits where it can."""
    writable = logits.is_contiguous() and logits.data_ptr() % 16 == 0 and not logits.is_leaf
    if not (writable and torch.is_grad_enabled()):
        return token_logprobs(logits, tokens, mask)
    check_token_logprobs(logits, tokens, mask, 1.0)
    try:
        return _Overwriting.apply(logits, tokens, mask)
    except ValueError as error:  # A token outside the vocabulary.
        raise ArgumentValueError(*error.args) from None


class _Overwriting(torch.autograd.Function):
    """`token_logprobs` with the backward kernel that works in place."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
        logprobs, _, saved = _backend.ops.token_logprobs(logits, tokens, mask, 1.0)
        save(ctx, (logits, tokens, mask, saved))
        return logprobs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True needs inplace_backward=False")
        logits, tokens, mask, saved = ctx.saved_tensors
        _backend.ops.token_logprobs_backward_(logits, tokens, mask, 1.0, saved, upstream, None)
        # Whatever else has saved the logits now raises, instead of using their gradient.
        torch.autograd.graph.increment_version(logits)
        return logits.detach(), None, None
