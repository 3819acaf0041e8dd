"""The ops as trainers usually write them in eager PyTorch, under the ops' own names."""

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]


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


def ppo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    log_ratio = (wide(logprobs) - old_logprobs).clamp(-20, 20)
    ratio = log_ratio.exp()
    plain, limited = -advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)
    with torch.no_grad():
        stats = {
            "clip_fraction": masked_reduce(limited > plain, mask),
            "approx_kl": masked_reduce(ratio - 1 - log_ratio, mask),
        }
    return masked_reduce(torch.maximum(plain, limited), mask), stats


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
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


def exact_kl(logits: Tensor, ref_logits: Tensor, mask: Tensor) -> Tensor:
    log_p = wide(logits).log_softmax(-1)
    return masked_reduce((log_p.exp() * (log_p - wide(ref_logits).log_softmax(-1))).sum(-1), mask)
