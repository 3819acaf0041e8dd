"""GRPO in one page: a tiny Llama learns to count down from a digit to 0, and then to stop.

python examples/grpo.py [ppo | gspo | cispo | sapo | dppo]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import rlhf_ext
from rlhf_ext import hf

OBJECTIVES: dict[str, Callable[..., Any]] = {
    "ppo": partial(rlhf_ext.ppo_loss, clip_high=0.28),
    "gspo": partial(rlhf_ext.gspo_loss, clip=0.1),  # Rows this short need a wide range.
    "cispo": partial(rlhf_ext.cispo_loss, max_ratio=2.0),
    "sapo": rlhf_ext.sapo_loss,
    "dppo": rlhf_ext.dppo_loss,
}
END = LIMIT = 8  # The digits are 0 to 7. A response has at most 8 tokens.
PROMPTS, GROUP, EPOCHS = 16, 16, 2


def train(objective: str, steps: int) -> Iterator[tuple[float, float]]:
    """Yields each step's share of right answers, and how far its first ratios were from 1."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=END + 1, num_hidden_layers=2, **sizes))
    optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    for _ in range(steps):
        prompts = torch.randint(END, (PROMPTS, 1))
        drawn = hf.sample(model, prompts, max_new_tokens=LIMIT, num_samples=GROUP, eos_token_id=END)
        ids, attended, mask, old = drawn[:4]
        answers = (ids[:, :1] - torch.arange(ids.shape[1])) % (END + 1)  # After 0 comes END.
        scores = (mask & (ids == answers))[:, 1:].cumprod(1).sum(1) / (ids[:, 0] + 1)
        advantages = rlhf_ext.group_advantages(scores, GROUP)

        for epoch in range(EPOCHS):
            logprobs = hf.logprobs(model, ids, attended, mask)  # Rows that begin alike share work.
            if epoch == 0:
                mismatch = (logprobs - old)[mask].expm1().abs().max().item()
            loss, _ = OBJECTIVES[objective](logprobs, old, advantages, mask)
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
