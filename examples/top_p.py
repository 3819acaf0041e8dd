"""Top-p sampling by the `generate` of transformers, in place of the trainer's own sampler.

python examples/top_p.py
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_ext.train import PPOConfig, PPOTrainer


def top_p_sampler(model: Any, eos: int, config: PPOConfig, top_p: float) -> Callable[..., Any]:
    """Makes a function for `generate=`. Its log-probs are those of the narrowed distribution."""

    def generate(prompts: list[list[int]]) -> list[dict[str, Any]]:
        width = max(map(len, prompts))
        ids = torch.tensor(
            [[-1] * (width - len(row)) + row for row in prompts], device=model.device
        )
        output = model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            do_sample=True,
            top_p=top_p,
            top_k=0,
            temperature=config.temperature,
            max_new_tokens=config.max_response_tokens,
            eos_token_id=eos,
            pad_token_id=eos,
            return_dict_in_generate=True,
            output_scores=True,
        )
        logprobs = model.compute_transition_scores(
            output.sequences, output.scores, normalize_logits=True
        )
        responses = []
        for tokens, own in zip(
            output.sequences[:, width:].tolist(), logprobs.tolist(), strict=True
        ):
            end = tokens.index(eos) + 1 if eos in tokens else len(tokens)
            responses.append(
                {"tokens": tokens[:end], "logprobs": own[:end], "truncated": eos not in tokens}
            )
        return responses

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
