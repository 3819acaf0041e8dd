"""Top-p sampling in the trainer, by a function for `generate=` that calls `hf.sample`.

python examples/top_p.py
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_ext import hf
from rlhf_ext.train import PPOConfig, PPOTrainer


def top_p_sampler(model: Any, eos: int, config: PPOConfig, top_p: float) -> Callable[..., Any]:
    """Makes a function for `generate=`. Its log-probs are those of the narrowed distribution."""

    def generate(prompts: list[list[int]]) -> list[dict[str, Any]]:
        ids = pad_sequence([torch.tensor(row) for row in prompts], True, -1)
        drawn = hf.sample(
            model,
            ids,
            ids >= 0,
            max_new_tokens=config.max_response_tokens,
            temperature=config.temperature,
            top_p=top_p,
            eos_token_id=eos,
        )
        rows = zip(
            drawn.input_ids, drawn.sampler_logprobs, drawn.loss_mask, drawn.truncated, strict=True
        )
        return [
            {
                "tokens": row[mask].tolist(),
                "logprobs": own[mask].tolist(),
                "truncated": bool(cut_off),
            }
            for row, own, mask, cut_off in rows
        ]

    return generate


def short_words(responses: list[str]) -> list[float]:
    return [-len(text) / (1 + len(text.split())) for text in responses]


if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer, config = AutoTokenizer.from_pretrained("distilbert/distilgpt2"), PPOConfig(steps=5)
    generate = top_p_sampler(model, tokenizer.eos_token_id, config, top_p=0.9)
    trainer = PPOTrainer(model, tokenizer, short_words, config, generate=generate)
    for metrics in trainer.train(["The weather is", "Yesterday I"]):
        print("step {step}: score {score:.2f}, sampler gap {sampler_gap:.2f}".format(**metrics))
