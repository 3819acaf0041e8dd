"""GRPO in one page: a tiny Llama learns to count down from a digit to 0, and then to stop.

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


@torch.no_grad()
def sample(model: LlamaForCausalLM, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Extends the one-token prompts `ids`. Also returns each token's log-prob, 0 for a prompt."""
    logprobs = torch.zeros(ids.shape)
    for _ in range(LIMIT):
        chances = model(ids).logits[:, -1].softmax(-1)
        draw = torch.multinomial(chances, 1)
        ids = torch.cat([ids, draw], 1)
        logprobs = torch.cat([logprobs, chances.gather(1, draw).log()], 1)
    return ids, logprobs


def train(objective: str, steps: int) -> Iterator[tuple[float, float]]:
    """Yields each step's share of right answers, and how far its first ratios were from 1."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=END + 1, num_hidden_layers=2, **sizes))
    optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    for _ in range(steps):
        prompts = torch.randint(END, (PROMPTS, 1)).repeat_interleave(GROUP, 0)
        ids, old = sample(model, prompts)
        attended = F.pad(ids == END, (1, -1)).cumsum(1) == 0  # Up to the first END.
        mask = attended & (torch.arange(1 + LIMIT) > 0)  # The responses.
        answers = (prompts - torch.arange(1 + LIMIT)) % (END + 1)  # After 0 comes END.
        scores = (mask & (ids == answers))[:, 1:].cumprod(1).sum(1) / (prompts[:, 0] + 1)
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
