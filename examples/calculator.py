"""A tool loop: where the model writes `[2 + 3 =`, a calculator adds ` 5]`, which is masked.

python examples/calculator.py
"""

import operator
import random
import re
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_ext.train import PPOConfig, PPOTrainer

CALL = re.compile(r"\[\s*(\d{1,9})\s*([-+*])\s*(\d{1,9})\s*=$")
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def with_calculator(model: Any, tokenizer: Any, limit: int) -> Callable[..., Any]:
    """Makes a function for `generate=`. A response ends at a full stop, or after `limit` draws."""

    def respond(prompt: list[int]) -> dict[str, Any]:
        tokens, mask, unread, cache = list[int](), list[int](), prompt, dict[str, Any]()
        for _ in range(limit):
            output = model(torch.tensor([unread], device=model.device), use_cache=True, **cache)
            name = "cache" if "cache" in output else "past_key_values"  # As older releases call it.
            cache = {name: output[name]}
            unread = [int(torch.multinomial(output.logits[0, -1].softmax(-1), 1))]
            if call := CALL.search(text := tokenizer.decode(tokens + unread)):
                result = OPERATORS[call[2]](int(call[1]), int(call[3]))
                unread += tokenizer(f" {result}]", add_special_tokens=False)["input_ids"]
            tokens, mask = tokens + unread, mask + [1] + [0] * (len(unread) - 1)
            if text.endswith("."):
                break
        return {"tokens": tokens, "mask": mask, "truncated": not text.endswith(".")}

    return lambda prompts: list(map(respond, prompts))


def correct(responses: list[str], answer: list[int]) -> list[bool]:
    return [text.endswith(f"] {x}.") for text, x in zip(responses, answer, strict=True)]


if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    shown = "".join(
        f"{a} times {b} is [{a} * {b} = {a * b}] {a * b}.\n" for a, b in [(12, 7), (31, 5)]
    )
    pairs = ((random.randrange(99), random.randrange(99)) for _ in range(200))
    rows = [{"prompt": f"{shown}{a} times {b} is", "answer": a * b} for a, b in pairs]
    config = PPOConfig.preset("reasoning", steps=8, batch_size=32, learning_rate=1e-5)
    trainer = PPOTrainer(
        model, tokenizer, correct, config, generate=with_calculator(model, tokenizer, 10)
    )
    for metrics in trainer.train(rows):
        print("step {step}: {score:.0%} right".format(**metrics), flush=True)
