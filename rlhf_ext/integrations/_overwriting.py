"""Log-probs whose backward overwrites the logits with their gradient, to save the memory."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend, _checks, token_logprobs
from rlhf_ext.ops._autograd import save


def overwriting_logprobs(logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    writable = logits.is_contiguous() and logits.data_ptr() % 16 == 0 and not logits.is_leaf
    if not (writable and torch.is_grad_enabled()):
        return token_logprobs(logits, tokens, mask)
    _checks.token_logprobs(logits, tokens, mask, 1.0)
    return _Overwriting.apply(logits, tokens, mask)


class _Overwriting(torch.autograd.Function):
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
