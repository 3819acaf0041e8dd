"""The ops over the vocabulary. Unlike the kernels, these make several copies of the logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _checks
from rlhf_ext._arguments import result_dtype
from rlhf_ext.reference._losses import checked_loss
from rlhf_ext.reference._rows import vetted, widest


def token_logprobs(
    logits: Tensor, tokens: Tensor, mask: Tensor | None = None, *, temperature: float = 1.0
) -> Tensor:
    temperature = _checks.token_logprobs(logits, tokens, mask, temperature)
    return checked_token_logprobs(logits, tokens, mask, temperature, False)[0]


def token_logprobs_and_entropy(
    logits: Tensor, tokens: Tensor, mask: Tensor | None = None, *, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    temperature = _checks.token_logprobs(logits, tokens, mask, temperature)
    return checked_token_logprobs(logits, tokens, mask, temperature, True)


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
) -> Tensor:
    options = _checks.linear_logprobs(hidden, weight, tokens, mask, bias, temperature)
    return checked_linear_logprobs(hidden, weight, bias, tokens, mask, *options, False)[0]


def linear_logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    options = _checks.linear_logprobs(hidden, weight, tokens, mask, bias, temperature)
    return checked_linear_logprobs(hidden, weight, bias, tokens, mask, *options, True)


def exact_kl(
    logits: Tensor,
    ref_logits: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    temperature, reducing = _checks.exact_kl(
        logits, ref_logits, mask, temperature, reduction, normalizer
    )
    kl = kl_per_position(logits, ref_logits, mask, temperature)
    result, _ = checked_loss(torch.atleast_1d(kl), reducing)
    return result.reshape(kl.shape) if reduction == "none" else result


def _select(x: Tensor, mask: Tensor | None) -> Tensor:
    """0 at masked positions, in `x` of shape [...] or [..., width]."""
    if mask is None:
        return x
    keep = mask.to(torch.bool, copy=True)
    return torch.where(keep if x.dim() == keep.dim() else keep.unsqueeze(-1), x, 0)


def _log_softmax(logits: Tensor, mask: Tensor | None, temperature: float) -> Tensor:
    x = _select(logits.to(widest(logits, result_dtype(logits))), mask).contiguous()
    x = torch.where(x == -math.inf, x.detach(), x)
    return ((x - x.detach().amax(-1, keepdim=True)) / temperature).log_softmax(-1)


def _expectation(log_p: Tensor, terms: Tensor) -> Tensor:
    """What has no probability adds nothing, even if its term is infinite."""
    p = log_p.exp()
    return (p * torch.where(p == 0, 0, terms)).sum(-1)


def checked_token_logprobs(
    logits: Tensor, tokens: Tensor, mask: Tensor | None, temperature: float, entropy: bool
) -> tuple[Tensor, Tensor]:
    """Without `entropy`, the second result is just the first again."""
    size, dtype = logits.shape[-1], result_dtype(logits)
    ids = _select(tokens.long(), mask)
    valid = (ids >= 0) & (ids < size)

    def complaint() -> str:
        bad = ids[~valid][0].item()
        advice = "; pass mask=tokens != -100" if bad == -100 else ""
        return f"tokens must be in [0, {size}) where unmasked, got {bad}{advice}"

    validity = vetted(valid, complaint)
    log_p = _log_softmax(logits, mask, temperature)

    def finish(x: Tensor) -> Tensor:
        return _select(x * validity, mask).to(dtype).contiguous()

    logprobs = finish(log_p.gather(-1, ids.clamp(0, size - 1).unsqueeze(-1)).squeeze(-1))
    return logprobs, finish(_expectation(log_p, -log_p)) if entropy else logprobs


def checked_linear_logprobs(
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
    first, second = checked_token_logprobs(logits, tokens, mask, temperature, entropy)
    return first.to(dtype), second.to(dtype)


def kl_per_position(
    logits: Tensor, ref_logits: Tensor, mask: Tensor | None, temperature: float
) -> Tensor:
    log_p = _log_softmax(logits, mask, temperature)
    log_q = _log_softmax(ref_logits.detach(), mask, temperature)
    # sum(q) - sum(p) is 0 but for rounding, and cancels what that rounding does to the rest.
    kl = _expectation(log_p, log_p - log_q - 1) + log_q.exp().sum(-1)
    # Rounding may dip below 0. Only the value is mended, so that the derivatives stay.
    return (kl - kl.detach().clamp(max=0)).to(result_dtype(logits, ref_logits))
