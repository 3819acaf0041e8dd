"""GRPO from the ops: a tiny Llama learns to count down from a digit to 0, and then to stop.

python examples/grpo.py [ppo | gspo | cispo | sapo | dppo]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import rlhf_ext

OBJECTIVES: dict[str, Callable[..., Any]] = {
    "ppo": partial(rlhf_ext.ppo_loss, clip_high=0.28),
    "gspo": partial(rlhf_ext.gspo_loss, clip=0.1),  # Rows this short need a wide range.
    "cispo": partial(rlhf_ext.cispo_loss, max_ratio=2.0),
    "sapo": rlhf_ext.sapo_loss,
    "dppo": rlhf_ext.dppo_loss,
}
END = LIMIT = 8  # The digits are 0 to 7. A response has at most 8 tokens.
PROMPTS, GROUP, TOP_P, EPOCHS = 16, 16, 0.98, 2


@torch.no_grad()
def sample(model: LlamaForCausalLM, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Extends `ids` by top-p sampling. Also returns each draw's log-prob and its support."""
    logprobs, supports = [], []
    for _ in range(LIMIT):
        chances, ranked = model(ids).logits[:, -1].softmax(-1).sort(descending=True)
        chances = chances * (chances.cumsum(-1) - chances < TOP_P)
        draw = torch.multinomial(chances, 1)
        ids = torch.cat([ids, ranked.gather(1, draw)], 1)
        logprobs.append((chances.gather(1, draw)[:, 0] / chances.sum(-1)).log())
        supports.append(ranked.masked_fill(chances == 0, -1))
    return ids, torch.stack(logprobs, 1), torch.stack(supports, 1)


def train(objective: str, steps: int) -> Iterator[tuple[float, float]]:
    """Yields each step's share of right answers, and how far its first ratios were from 1."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=END + 1, num_hidden_layers=2, **sizes))
    optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    for _ in range(steps):
        prompts = torch.randint(END, (PROMPTS, 1)).repeat_interleave(GROUP, 0)
        ids, sampled, support = sample(model, prompts)
        responses = ids[:, 1:]
        keep = F.pad(responses == END, (1, -1)).cumsum(1) == 0  # Up to the first END.
        answers = (prompts - 1 - torch.arange(LIMIT)) % (END + 1)  # After 0 comes END.
        scores = (keep & (responses == answers)).cumprod(1).sum(1) / (prompts[:, 0] + 1)
        advantages = rlhf_ext.group_advantages(scores, GROUP)

        # Packs the sequences into one row, [1, N]. Position t predicts the token at t + 1.
        cu_seqlens = F.pad(keep.sum(1).cumsum(0), (1, 0))
        inputs, targets = ids[:, :-1][keep][None], ids[:, 1:][keep][None]
        positions = (keep.cumsum(1) - 1)[keep][None]
        old, support = sampled[keep][None], support[keep][None]

        for epoch in range(EPOCHS):
            hidden = model.model(inputs, position_ids=positions, use_cache=False).last_hidden_state
            head = model.lm_head.weight
            logprobs = rlhf_ext.linear_logprobs(hidden, head, targets, support=support)
            if epoch == 0:  # With the support, these are the sampler's own log-probs.
                mismatch = (logprobs - old).expm1().abs().max().item()
            loss, _ = OBJECTIVES[objective](logprobs, old, advantages, cu_seqlens=cu_seqlens)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        yield (scores == 1).float().mean().item(), mismatch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", nargs="?", choices=OBJECTIVES, default="ppo")
    for step, (share, mismatch) in enumerate(train(parser.parse_args().objective, 200), 1):
        if step % 20 == 0:
            print(f"step {step}: {share:.0%} right; first ratios within {mismatch:.0e} of 1")
