"""Draws tokens from logits, under top-k, top-p and min-p."""

import math

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import Batch, number, result_dtype, whole_number
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops.vocabulary import check_softmax

Drawn = tuple[Tensor, Tensor, Tensor]


def sample_tokens(
    logits: Tensor,
    uniforms: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> Drawn:
    """Draws a token from `softmax(logits / temperature)` for each position, with no sort or copy.

    The token is the first id at which the running sum of the kept probabilities, in the order of
    the ids, passes the uniform's share of their total. The filters apply in the order below, and
    each keeps all ids that tie at its edge. An id of probability 0 is never drawn.

    Args:
        logits: `[..., V]`. A row with a NaN, or with no finite largest logit, gives the id 0 and
            NaN log-probs.
        uniforms: `[...]`, random numbers in [0, 1). float64 ones can reach the rarest tokens.
        temperature: above 0.
        top_k: keeps the k most likely ids.
        top_p: of those, keeps the fewest most likely whose share of them reaches this, in (0, 1].
        min_p: of those, keeps the ids that are at least this times as likely as the most likely.

    Returns:
        The tokens in int64; their log-probs before the filters, as `token_logprobs` gives them;
        and their log-probs in the filtered distribution. None has a gradient.
    """
    batch = Batch("logits", logits)
    batch.per_row("uniforms", uniforms, row="position")
    if (size := logits.shape[-1]) == 0:
        raise ArgumentValueError(f"logits must have at least one id, got {list(logits.shape)}")
    scale, _ = check_softmax(temperature, 1.0, None)
    top_k = size if top_k is None else min(whole_number("top_k", top_k), size)
    top_p = 1.0 if top_p is None else number("top_p", top_p, 0, 1)
    min_p = 0.0 if min_p is None else number("min_p", min_p, 0, 1)
    if top_k == 0 or top_p == 0:
        name = "top_k" if top_k == 0 else "top_p"
        raise ArgumentValueError(f"{name} must be above 0, or None to keep every id, got 0")
    min_gap = -math.log(min_p) / scale if min_p else math.inf
    op = _backend.ops.sample_tokens if _backend.serves(logits, differentiable=False) else _plain
    return op(logits.detach(), uniforms.detach(), scale, top_k, top_p, min_gap)


def _plain(
    logits: Tensor, uniforms: Tensor, scale: float, top_k: int, top_p: float, min_gap: float
) -> Drawn:
    in_range = (uniforms >= 0) & (uniforms < 1)
    if _backend.on_host(uniforms) and _backend.has_values(uniforms) and not in_range.all():
        raise ArgumentValueError(f"uniforms must be in [0, 1), got {uniforms[~in_range][0].item()}")
    dtype = result_dtype(logits)
    logits = logits.to(torch.float32 if logits.is_mps else torch.float64)
    gaps = logits - logits.amax(-1, keepdim=True)
    weights, kept = (gaps * scale).exp(), gaps >= -min_gap
    if top_k < logits.shape[-1] or top_p < 1:
        ordered = gaps.sort(descending=True).values
        edge = ordered[..., top_k - 1 : top_k]
        if top_p < 1:
            sums = (ordered * scale).exp().where(ordered >= edge, 0).cumsum(-1)
            edge = ordered.gather(-1, (sums < top_p * sums[..., -1:]).sum(-1, keepdim=True))
        kept = kept & (gaps >= edge)

    sums = weights.where(kept, 0).cumsum(-1)
    total, kept_total = weights.sum(-1), sums[..., -1]
    is_valid = in_range & (total > 0)
    # Where rounding takes the target up to the total, the last id with any weight is drawn.
    is_before = (sums <= (uniforms * kept_total)[..., None]) & (sums < kept_total[..., None])
    tokens = is_before.sum(-1).where(is_valid, 0)
    drawn = (scale * gaps.gather(-1, tokens[..., None])[..., 0]).where(is_valid, math.nan)
    return tokens, (drawn - total.log()).to(dtype), (drawn - kept_total.log()).to(dtype)


@_backend.fake("sample_tokens")
def _(logits: Tensor, *rest: object) -> Drawn:
    logprobs = logits.new_empty(logits.shape[:-1], dtype=result_dtype(logits))
    return torch.empty_like(logprobs, dtype=torch.int64), logprobs, torch.empty_like(logprobs)
