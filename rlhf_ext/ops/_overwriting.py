"""Log-probs whose backward overwrites the logits with their gradient, to save the memory."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext.ops._autograd import save
from rlhf_ext.ops._targets import Targets, check_positions, check_targets
from rlhf_ext.ops._vocabulary import run_kernel, token_logprobs


def overwriting_logprobs(logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    """`token_logprobs`, with a backward that writes the gradient over the logits where it can."""
    writable = logits.is_contiguous() and logits.data_ptr() % 16 == 0 and not logits.is_leaf
    if not (writable and torch.is_grad_enabled()):
        return token_logprobs(logits, tokens, mask)
    targets = check_targets(check_positions("logits", logits, mask), tokens, None, mask, (1.0, 0.0))
    return _Overwriting.apply(logits, targets)


class _Overwriting(torch.autograd.Function):
    """`token_logprobs` with the backward kernel that works in place."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Targets) -> Tensor:
        logprobs, _, *saved = run_kernel(logits, targets, None, False, None, None)
        save(ctx, (logits, targets.tokens, targets.mask, *saved))
        return logprobs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True needs inplace_backward=False")
        logits, tokens, mask, *saved = ctx.saved_tensors
        targets = Targets(tokens, None, mask, 1.0, 0.0)
        _backend.ops.token_logprobs_backward_(logits, *targets, None, *saved, upstream, None)
        # Whatever else has saved the logits now raises, instead of using their gradient.
        torch.autograd.graph.increment_version(logits)
        return logits.detach(), None
