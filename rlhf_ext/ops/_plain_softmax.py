"""The ops over the vocabulary in plain PyTorch. Unlike the kernels, these copy the logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext._arguments import result_dtype
from rlhf_ext.ops._rows import nan_unless, widest


def _select(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zeroes the masked positions of `x`, which has shape [...] or [..., width]."""
    if mask is None:
        return x
    keep = mask.to(torch.bool, copy=True)
    return torch.where(keep if x.dim() == keep.dim() else keep.unsqueeze(-1), x, 0)


def _log_softmax(logits: Tensor, mask: Tensor | None, temperature: float) -> Tensor:
    x = _select(logits.to(widest(logits, result_dtype(logits))), mask).contiguous()
    x = torch.where(x == -math.inf, x.detach(), x)
    return ((x - x.detach().amax(-1, keepdim=True)) / temperature).log_softmax(-1)


def _expectation(log_p: Tensor, terms: Tensor) -> Tensor:
    """The mean of `terms` under p. A token of probability 0 adds nothing, even if infinite."""
    p = log_p.exp()
    return (p * torch.where(p == 0, 0, terms)).sum(-1)


def plain_token_logprobs(
    logits: Tensor, tokens: Tensor, mask: Tensor | None, temperature: float, entropy: bool
) -> tuple[Tensor, Tensor]:
    """Log-probs and entropy in plain PyTorch. Without `entropy`, returns the log-probs twice."""
    size, dtype = logits.shape[-1], result_dtype(logits)
    ids = _select(tokens.long(), mask)
    valid = (ids >= 0) & (ids < size)

    def complaint() -> str:
        bad = ids[~valid][0].item()
        advice = "; pass mask=tokens != -100" if bad == -100 else ""
        return f"tokens must be in [0, {size}) where unmasked, got {bad}{advice}"

    validity = nan_unless(valid, complaint)
    log_p = _log_softmax(logits, mask, temperature)

    def finish(x: Tensor) -> Tensor:
        return _select(x * validity, mask).to(dtype).contiguous()

    logprobs = finish(log_p.gather(-1, ids.clamp(0, size - 1).unsqueeze(-1)).squeeze(-1))
    return logprobs, finish(_expectation(log_p, -log_p)) if entropy else logprobs


def plain_linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    mask: Tensor | None,
    temperature: float,
    product: torch.dtype,
    entropy: bool,
) -> tuple[Tensor, Tensor]:
    dtype = result_dtype(hidden, weight, bias)
    hidden = _select(hidden, mask).to(product).contiguous()
    logits = F.linear(hidden, weight.to(product), None if bias is None else bias.to(product))
    first, second = plain_token_logprobs(logits, tokens, mask, temperature, entropy)
    return first.to(dtype), second.to(dtype)


def kl_per_position(
    logits: Tensor, ref_logits: Tensor, mask: Tensor | None, temperature: float
) -> Tensor:
    """The exact KL at each position, in plain PyTorch."""
    log_p = _log_softmax(logits, mask, temperature)
    log_q = _log_softmax(ref_logits.detach(), mask, temperature)
    # This adds sum(q) - sum(p), which is 0 in theory, to cancel the rounding error of the rest.
    kl = _expectation(log_p, log_p - log_q - 1) + log_q.exp().sum(-1)
    # Rounding may dip below 0. Only the value is clamped, so that the derivatives are unchanged.
    return (kl - kl.detach().clamp(max=0)).to(result_dtype(logits, ref_logits))
