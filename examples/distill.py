"""On-policy distillation (Agarwal et al. 2024): a small model learns from a teacher's opinion of
its own samples.

python examples/distill.py [reverse_kl | forward_kl | jsd]
"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_ext import hf, masked_reduce

PROMPTS = ["The", "In the", "She said", "It was", "A new", "We", "After", "Last year,"]
LENGTH = 32  # Of a response.


def distill(
    student: Any, teacher: Any, prompts: Any, kind: str, steps: int, learning_rate: float = 5e-5
) -> Iterator[float]:
    """Yields each step's KL from the student to the teacher, on samples that it has not trained on.

    `prompts` has `input_ids` and `attention_mask`.
    """
    optimizer = torch.optim.Adam(student.eval().parameters(), learning_rate)  # With no dropout.
    for _ in range(steps):
        ids, attended, mask, *_ = hf.sample(
            student, **prompts, max_new_tokens=LENGTH, eos_token_id=[]
        )
        given = student, teacher, ids, attended, mask

        loss = masked_reduce(hf.divergence(*given, kind=kind), mask)
        with torch.no_grad():
            kl = loss if kind == "reverse_kl" else masked_reduce(hf.divergence(*given), mask)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield kl.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["reverse_kl", "forward_kl", "jsd"]
    parser.add_argument("kind", nargs="?", choices=kinds, default=kinds[0])
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.teacher)
    tokenizer.pad_token = tokenizer.eos_token
    student, teacher = map(AutoModelForCausalLM.from_pretrained, (args.student, args.teacher))
    prompts = tokenizer(PROMPTS * 2, padding=True, return_tensors="pt")
    for step, kl in enumerate(distill(student, teacher, prompts, args.kind, args.steps), 1):
        print(f"step {step}: KL {kl:.3f} a token", flush=True)
