"""The ops as trainers usually write them in eager PyTorch."""

import torch


def gae(rewards, values, mask, *, gamma, lam):
    """A Python loop over time that skips masked tokens."""
    keep = mask.bool()
    next_value = advantage = torch.zeros_like(values[:, 0])
    columns = []
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        advantage = torch.where(keep[:, t], delta + gamma * lam * advantage, advantage)
        next_value = torch.where(keep[:, t], values[:, t], next_value)
        columns.append(advantage)
    advantages = torch.stack(columns[::-1], dim=1)
    return advantages * keep, (advantages + values) * keep


def rollout_gae(rewards, values, next_values, terminated, truncated, *, dim, gamma, lam):
    assert dim == 0
    deltas = rewards + gamma * next_values * ~terminated - values
    decays = gamma * lam * ~(terminated | truncated)
    advantages = torch.empty_like(rewards)
    advantage = torch.zeros_like(rewards[0])
    for t in reversed(range(len(rewards))):
        advantages[t] = advantage = deltas[t] + decays[t] * advantage
    return advantages, advantages + values


def mean(x, mask):
    return (x * mask).sum() / mask.sum()


def whiten(x, mask):
    centred = x - mean(x, mask)
    variance = (centred.square() * mask).sum() / (mask.sum() - 1)
    return centred * torch.rsqrt(variance + 1e-8) * mask


def kl_rewards(scores, logprobs, ref_logprobs, mask, *, beta):
    kl = (logprobs - ref_logprobs) * mask
    last = mask.shape[1] - 1 - mask.flip(1).byte().argmax(1, keepdim=True)
    return (-beta * kl).scatter_add_(1, last, scores.unsqueeze(1)), kl.sum(1)


def masked_kl(logprobs, ref_logprobs, mask):
    d = logprobs - ref_logprobs
    return mean(torch.exp(-d) - 1 + d, mask)


def ppo_loss(logprobs, old_logprobs, advantages, mask):
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)
    ratio = log_ratio.exp()
    plain, limited = -advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)
    with torch.no_grad():
        stats = {
            "clip_fraction": mean(limited > plain, mask),
            "approx_kl": mean(ratio - 1 - log_ratio, mask),
        }
    return mean(torch.maximum(plain, limited), mask), stats


def token_logprobs_and_entropy(logits, tokens):
    log_p = logits.log_softmax(-1)
    return log_p.gather(-1, tokens.unsqueeze(-1)).squeeze(-1), -(log_p.exp() * log_p).sum(-1)


def linear_logprobs_and_entropy(hidden, weight, tokens):
    return token_logprobs_and_entropy(hidden @ weight.T, tokens)


def exact_kl(logits, ref_logits):
    log_p = logits.log_softmax(-1)
    return (log_p.exp() * (log_p - ref_logits.log_softmax(-1))).sum(-1).mean()


def value_loss(values, old_values, returns, mask):
    plain = (values - returns).square()
    limited = (values.clamp(old_values - 0.2, old_values + 0.2) - returns).square()
    stats = {"clip_fraction": mean(limited > plain, mask)}
    return 0.5 * mean(torch.maximum(plain, limited), mask), stats
