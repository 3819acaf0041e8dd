"""The ops over the vocabulary in plain PyTorch. Unlike the kernels, these copy the logits."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext._arguments import result_dtype
from rlhf_ext.ops._rows import widest
from rlhf_ext.ops.vocabulary._shards import Shard, check_sharded_ids, owns, shared, summed
from rlhf_ext.ops.vocabulary._targets import PADDING, Targets, named_ids


def select(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zeroes the masked positions of `x`, which has shape [...] or [..., width]."""
    if mask is None:
        return x
    keep = mask.to(torch.bool, copy=True)
    return torch.where(keep if x.dim() == keep.dim() else keep.unsqueeze(-1), x, 0)


def _capped(logits: Tensor, mask: Tensor | None, tanh_scale: float) -> Tensor:
    x = select(logits.to(widest(logits, result_dtype(logits))), mask).contiguous()
    return torch.where(x == -math.inf, -math.inf, (x * tanh_scale).tanh() if tanh_scale else x)


def _log_softmax(x: Tensor, scale: float, shard: Shard | None = None) -> Tensor:
    largest = x.detach().amax(-1, keepdim=True)
    if shard is None:
        return ((x - largest) * scale).log_softmax(-1)
    dist.all_reduce(largest, dist.ReduceOp.MAX, shard.group)
    z = (x - largest) * scale
    return z - shared(summed(z.exp().sum(-1, keepdim=True), shard).log(), shard)


def _expectation(log_p: Tensor, terms: Tensor) -> Tensor:
    """The mean of `terms` under p. A token of probability 0 adds nothing, even if infinite."""
    p = log_p.exp()
    return (p * torch.where(p == 0, 0, terms)).sum(-1)


def _pick(x: Tensor, ids: Tensor, shard: Shard | None) -> Tensor:
    """Each id's entry of `x`, from whichever rank has it. An id that none has gives 0."""
    own = shard or Shard(None, 0, x.shape[-1])
    found = x.gather(-1, (ids - own.start).clamp(0, own.size - 1))
    return summed(found.where(owns(own, ids), 0), shard)


def _over_support(x: Tensor, ids: Tensor, count: int, scale: float, shard: Shard | None) -> Tensor:
    """The log-probs of the first `count` ids, normalised over all the distinct ones."""
    ordered = ids.sort().values.contiguous()
    distinct = ordered != F.pad(ordered, (1, 0), value=PADDING)[..., :-1]
    nothing = ~distinct.any(-1, keepdim=True)  # Such a row is zeroed, and must not be NaN.
    log_p = _log_softmax(_pick(x, ordered, shard).where(distinct | nothing, -math.inf), scale)
    return log_p.gather(-1, torch.searchsorted(ordered, ids[..., :count].contiguous()))


def plain_token_logprobs(
    logits: Tensor, targets: Targets, shard: Shard | None
) -> tuple[Tensor, ...]:
    """The log-probs, and the entropy if it is asked for, in plain PyTorch."""
    tokens, support, mask, scale, tanh_scale, with_entropy = targets
    rank, dtype = logits.dim(), result_dtype(logits)
    validity = check_sharded_ids(targets, rank, shard, logits.shape[-1])
    ids, x = named_ids(targets, rank), _capped(logits, mask, tanh_scale)
    several = tokens.dim() == rank
    count = tokens.shape[-1] if several else 1

    if support is None or with_entropy:
        log_p = _log_softmax(x, scale, shard)
    if support is None or count == 0:
        found = _pick(log_p if support is None else x, ids[..., :count], shard)
    else:
        found = _over_support(x, ids, count, scale, shard)
    found = found * validity.unsqueeze(-1)
    found = found.where(ids[..., :count] != PADDING, 0) if several else found.squeeze(-1)
    logprobs = select(found, mask).to(dtype).contiguous()
    if not with_entropy:
        return (logprobs,)
    entropy = summed(_expectation(log_p, -log_p), shard) * validity
    return logprobs, select(entropy, mask).to(dtype).contiguous()


def log_probs(
    logits: Tensor, mask: Tensor | None, scale: float, tanh_scale: float, shard: Shard | None
) -> Tensor:
    """The log-probs of all of this rank's ids."""
    return _log_softmax(_capped(logits, mask, tanh_scale), scale, shard)


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """These ids' part of KL(p || q)."""
    # This adds sum(q) - sum(p), which is 0 in theory, to cancel the rounding error of the rest.
    return _expectation(log_p, log_p - log_q - 1) + log_q.exp().sum(-1)


def jsd(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    """These ids' part of the generalised Jensen-Shannon divergence."""
    mixture = (1 - beta) * log_p.exp() + beta * log_q.exp()
    # Below this floor a term is nothing, and the logarithm's second derivative would overflow.
    log_m = mixture.clamp(min=torch.finfo(mixture.dtype).tiny ** 0.45).log()
    return beta * _expectation(log_q, log_q - log_m) + (1 - beta) * _expectation(
        log_p, log_p - log_m
    )
