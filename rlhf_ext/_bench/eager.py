"""The ops as trainers usually write them in eager PyTorch, under the ops' own names."""

from collections.abc import Callable

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]
WithStats = tuple[Tensor, dict[str, Tensor]]


def wide(x: Tensor) -> Tensor:
    """Upcasts a 16-bit tensor to float32, as sums in 16 bits would give a different result."""
    return x.float() if x.element_size() == 2 else x


def gae(rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float, lam: float) -> Pair:
    """`gae` as a Python loop over time that skips masked tokens."""
    rewards, values, keep = wide(rewards), wide(values), mask.bool()
    next_value = advantage = torch.zeros_like(values[:, 0])
    columns = []
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        advantage = torch.where(keep[:, t], delta + gamma * lam * advantage, advantage)
        next_value = torch.where(keep[:, t], values[:, t], next_value)
        columns.append(advantage)
    advantages = torch.stack(columns[::-1], dim=1)
    return advantages * keep, (advantages + values) * keep


def lambda_returns(rewards: Tensor, values: Tensor, mask: Tensor, **discounts: float) -> Tensor:
    return gae(rewards, values, mask, **discounts)[1]


def discounted_returns(rewards: Tensor, mask: Tensor, *, gamma: float) -> Tensor:
    rewards, keep = wide(rewards), mask.bool()
    total = torch.zeros_like(rewards[:, 0])
    columns = []
    for t in reversed(range(rewards.shape[1])):
        total = torch.where(keep[:, t], rewards[:, t] + gamma * total, total)
        columns.append(total)
    return torch.stack(columns[::-1], dim=1) * keep


def rollout_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    dim: int,
    gamma: float,
    lam: float,
) -> Pair:
    """`rollout_gae` as a Python loop. Time is the first axis, whatever `dim` says."""
    values = wide(values)
    deltas = rewards + gamma * wide(next_values) * terminated.logical_not() - values
    decays = gamma * lam * terminated.logical_or(truncated).logical_not()
    advantages = torch.empty_like(values)
    advantage = torch.zeros_like(values[0])
    for t in reversed(range(len(rewards))):
        advantages[t] = advantage = deltas[t] + decays[t] * advantage
    return advantages, advantages + values


def reverse_scan(terms: Tensor, factors: Tensor, *, dim: int) -> Tensor:
    z, rows = torch.zeros_like(wide(terms[0])), []
    for term, factor in zip(terms.unbind()[::-1], factors.unbind()[::-1], strict=True):
        z = term + factor * z
        rows.append(z)
    return torch.stack(rows[::-1])


def vtrace(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    log_ratios: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    dim: int,
    gamma: float,
    scan: Callable[..., Tensor] = reverse_scan,
) -> Pair:
    values, rho = wide(values), wide(log_ratios).exp().clamp(max=1)
    deltas = rho * (rewards + gamma * wide(next_values) * terminated.logical_not() - values)
    # With equal caps and no lambda, the advantages are the scan itself.
    z = scan(deltas, rho * gamma * terminated.logical_or(truncated).logical_not(), dim=dim)
    return z, values + z


def group_advantages(scores: Tensor, *, groups: int) -> Tensor:
    rows = wide(scores).view(-1, groups)
    return ((rows - rows.mean(1, keepdim=True)) / (rows.std(1, keepdim=True) + 1e-6)).flatten()


def masked_reduce(x: Tensor, mask: Tensor) -> Tensor:
    return (wide(x) * mask).sum() / mask.sum()


def whiten(x: Tensor, mask: Tensor) -> Tensor:
    centred = wide(x) - masked_reduce(x, mask)
    variance = (centred.square() * mask).sum() / (mask.sum() - 1)
    return centred * torch.rsqrt(variance + 1e-8) * mask


def kl_rewards(
    scores: Tensor, logprobs: Tensor, ref_logprobs: Tensor, mask: Tensor, *, beta: float
) -> Pair:
    kl = (wide(logprobs) - ref_logprobs) * mask
    last = mask.shape[1] - 1 - mask.flip(1).byte().argmax(1, keepdim=True)
    return (-beta * kl).scatter_add_(1, last, wide(scores).unsqueeze(1)), kl.sum(1)


def masked_kl(logprobs: Tensor, ref_logprobs: Tensor, mask: Tensor) -> Tensor:
    d = wide(logprobs) - ref_logprobs
    return masked_reduce(torch.exp(-d) - 1 + d, mask)


def _row_means(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask).sum(-1) / mask.sum(-1)


def _ratio(logprobs: Tensor, old_logprobs: Tensor) -> Pair:
    log_ratio = (wide(logprobs) - old_logprobs).clamp(-20, 20)
    return log_ratio.exp(), log_ratio


@torch.no_grad()
def _stats(clipped: Tensor, ratio: Tensor, log_ratio: Tensor, mask: Tensor) -> dict[str, Tensor]:
    return {
        "clip_fraction": masked_reduce(clipped, mask),
        "approx_kl": masked_reduce(ratio - 1 - log_ratio, mask),
    }


def ppo_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> WithStats:
    ratio, log_ratio = _ratio(logprobs, old)
    plain, limited = -advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)
    stats = _stats(limited > plain, ratio, log_ratio, mask)
    return masked_reduce(torch.maximum(plain, limited), mask), stats


def gspo_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor, *, clip: float
) -> WithStats:
    own = wide(logprobs) - old
    of_row = _row_means(own.detach(), mask).unsqueeze(-1)
    ratio = (of_row + (own - own.detach())).clamp(-20, 20).exp()
    plain, limited = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    stats = _stats(limited > plain, *_ratio(logprobs.detach(), old), mask)
    return _row_means(torch.maximum(plain, limited), mask).mean(), stats


def cispo_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor, *, max_ratio: float
) -> WithStats:
    ratio, log_ratio = _ratio(logprobs.detach(), old)
    terms = -advantages * ratio.clamp(max=max_ratio) * logprobs
    return masked_reduce(terms, mask), _stats(ratio > max_ratio, ratio, log_ratio, mask)


def sapo_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> WithStats:
    ratio, log_ratio = _ratio(logprobs, old)
    tau = torch.where(advantages > 0, 1.0, 1.05)
    terms = -advantages * torch.sigmoid(tau * (ratio - 1)) * 4 / tau
    stats = {"approx_kl": masked_reduce((ratio - 1 - log_ratio).detach(), mask)}
    return _row_means(terms, mask).mean(), stats


def dppo_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> WithStats:
    ratio, log_ratio = _ratio(logprobs.detach(), old)
    change = wide(logprobs.detach()).exp() - wide(old).exp()
    dropped = torch.where(advantages > 0, change > 0.2, change < -0.2)
    terms = -advantages * ratio * logprobs * ~dropped
    return masked_reduce(terms, mask), _stats(dropped, ratio, log_ratio, mask)


def importance_weights(
    logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor, *, max_ratio: float
) -> WithStats:
    ratio, log_ratio = _ratio(logprobs, sampler_logprobs)
    weights = ratio.clamp(max=max_ratio) * mask
    effective = masked_reduce(weights, mask).square() / masked_reduce(weights.square(), mask)
    return weights, {"effective": effective, **_stats(ratio > max_ratio, ratio, log_ratio, mask)}


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor) -> WithStats:
    values, old_values = wide(values), wide(old_values)
    plain = (values - returns).square()
    limited = (values.clamp(old_values - 0.2, old_values + 0.2) - returns).square()
    stats = {"clip_fraction": masked_reduce(limited > plain, mask)}
    return 0.5 * masked_reduce(torch.maximum(plain, limited), mask), stats


def _chosen(log_p: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    return log_p.gather(-1, tokens.unsqueeze(-1)).squeeze(-1) * mask


def token_logprobs(logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    return _chosen(wide(logits).log_softmax(-1), tokens, mask)


def token_logprobs_and_entropy(logits: Tensor, tokens: Tensor, mask: Tensor) -> Pair:
    log_p = wide(logits).log_softmax(-1)
    return _chosen(log_p, tokens, mask), -(log_p.exp() * log_p).sum(-1) * mask


def linear_logprobs(hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    return token_logprobs(torch.nn.functional.linear(hidden, weight), tokens, mask)


def linear_logprobs_and_entropy(
    hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor
) -> Pair:
    return token_logprobs_and_entropy(torch.nn.functional.linear(hidden, weight), tokens, mask)


def sample_tokens(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    chances = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    tokens = torch.searchsorted(chances.cumsum(-1), uniforms[:, None].to(chances), right=True)
    logprobs = chances.gather(-1, tokens)[:, 0].log()
    return tokens[:, 0], logprobs, logprobs


def token_divergence(logits: Tensor, teacher_logits: Tensor, mask: Tensor) -> Tensor:
    log_p = wide(logits).log_softmax(-1)
    return (log_p.exp() * (log_p - wide(teacher_logits).log_softmax(-1))).sum(-1) * mask


def exact_kl(logits: Tensor, ref_logits: Tensor, mask: Tensor) -> Tensor:
    return token_divergence(logits, ref_logits, mask).sum() / mask.sum()


def linear_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, mask: Tensor
) -> Tensor:
    linear = torch.nn.functional.linear
    return token_divergence(linear(hidden, weight), linear(teacher_hidden, teacher_weight), mask)
