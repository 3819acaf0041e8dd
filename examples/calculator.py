"""A tool loop: where the model writes `[2 + 3 =`, a calculator adds ` 5]`, which is masked.

python examples/calculator.py
"""

import operator
import random
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_ext import hf
from rlhf_ext.train import PPOConfig, PPOTrainer

CALL = re.compile(r"\[\s*(\d{1,9})\s*([-+*])\s*(\d{1,9})\s*=$")
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def with_calculator(model: Any, tokenizer: Any, limit: int) -> Callable[..., Any]:
    """Makes a function for `generate=`. A response ends at a full stop, or after `limit` draws."""

    def generate(prompts: list[list[int]]) -> list[dict[str, Any]]:
        responses: list[dict[str, Any]] = [{"tokens": [], "mask": []} for _ in prompts]
        going = list(zip(prompts, responses, strict=True))
        while going:  # Each turn runs to the next "=" or full stop.
            rows = [torch.tensor(prompt + response["tokens"]) for prompt, response in going]
            ids = pad_sequence(rows, batch_first=True, padding_value=-1)
            stops: dict[str, Any] = {"stop_strings": ["=", "."], "eos_token_id": []}
            drawn = hf.sample(
                model, ids, ids >= 0, max_new_tokens=limit, tokenizer=tokenizer, **stops
            )
            for (_, response), row, mask in zip(
                going, drawn.input_ids, drawn.loss_mask, strict=True
            ):
                add_turn(response, row[mask].tolist()[: limit - sum(response["mask"])])
            going = [(p, r) for p, r in going if r["truncated"] and sum(r["mask"]) < limit]
        return responses

    def add_turn(response: dict[str, Any], written: list[int]) -> None:
        text, added = tokenizer.decode(response["tokens"] + written), []
        if call := CALL.search(text):
            result = OPERATORS[call[2]](int(call[1]), int(call[3]))
            added = tokenizer(f" {result}]", add_special_tokens=False)["input_ids"]
        response["tokens"] += written + added
        response["mask"] += [1] * len(written) + [0] * len(added)
        response["truncated"] = not text.endswith(".")

    return generate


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
