"""A PPO step's time and peak memory, with the vocabulary ops and with plain log_softmax."""

import argparse
import statistics
import time
from contextlib import nullcontext
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measuring import DEVICES, MB, peak_memory, write_json
from rlhf_ext.train import PPOConfig, PPOTrainer, _policy
from rlhf_ext.train._prompts import OPENINGS, read_prompts


def plain_token_logprobs(logits, tokens, mask, *, temperature):
    scaled = logits if temperature == 1 else logits / temperature
    return scaled.log_softmax(-1).gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


def plain_linear_logprobs(hidden, weight, tokens, mask, *, bias, temperature):
    logits = torch.nn.functional.linear(hidden, weight, bias)
    return plain_token_logprobs(logits, tokens, mask, temperature=temperature)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--response-tokens", type=int, default=PPOConfig.max_response_tokens)
    parser.add_argument("--no-stop", action="store_true", help="do not stop at a sentence's end")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--json")
    args = parser.parse_args()

    device = DEVICES[-1]
    config = PPOConfig(
        steps=args.steps + 1,
        learning_rate=1e-12,  # Both sides then sample the same responses throughout.
        max_response_tokens=args.response_tokens,
        stop_strings=() if args.no_stop else (".", "!", "?"),
        cut_off="score",
    )
    plain = {"token_logprobs": plain_token_logprobs, "linear_logprobs": plain_linear_logprobs}
    sides = {"rlhf_ext": nullcontext, "log_softmax": lambda: mock.patch.multiple(_policy, **plain)}
    runs = {
        side: PPOTrainer(
            AutoModelForCausalLM.from_pretrained(args.model).to(device),
            AutoTokenizer.from_pretrained(args.model),
            lambda _, responses: [len(text) / 100 for text in responses],
            config,
        ).train(read_prompts(OPENINGS))
        for side in sides
    }

    steps = {side: [] for side in sides}
    for _ in range(config.steps):
        for side, patched in sides.items():
            with patched(), peak_memory(device) as peak:
                start = time.perf_counter()
                metrics = next(runs[side])
                seconds = time.perf_counter() - start
            steps[side].append((seconds, peak.bytes / MB, metrics["response_tokens"]))

    rows = []
    for side, (_, *measured) in steps.items():  # The first step also makes Adam's state.
        seconds, peaks, lengths = zip(*measured, strict=True)
        rows.append(
            {
                "by": side,
                "seconds": round(statistics.median(seconds), 2),
                "range": [round(min(seconds), 2), round(max(seconds), 2)],
                "peak_mb": round(max(peaks)),
                "mean_response_tokens": round(statistics.fmean(lengths), 1),
            }
        )
        print(", ".join(f"{key} {value}" for key, value in rows[-1].items()))
    write_json(args.json, rows)


if __name__ == "__main__":
    main()
