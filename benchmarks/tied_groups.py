"""The time of a GRPO update when none of the groups is tied, and when half of them are."""

import argparse
import dataclasses
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.recording import DEVICE, machine
from benchmarks.shares import now
from benchmarks.versus_trl import DISTILGPT2, GROUP_SIZE, prompts_of
from rlhf_ext._bench import results
from rlhf_ext.train import PPOConfig, PPOTrainer

PROMPTS, PROMPT_TOKENS, RESPONSE_TOKENS = 4, 128, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DISTILGPT2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    lengths = {"max_response_tokens": RESPONSE_TOKENS, "stop_at_eos": False}
    config = PPOConfig.preset("reasoning", beta=0, learning_rate=1e-9, **lengths)
    trainer = PPOTrainer(model, tokenizer, lambda responses: range(len(responses)), config)
    rollout = trainer.rollout(tokenizer.batch_decode(prompts_of(tokenizer, PROMPTS, PROMPT_TOKENS)))
    trainer.update(rollout)  # It makes Adam's state.

    is_even = torch.arange(len(rollout.scores), device=DEVICE) // GROUP_SIZE % 2 == 0
    batches = {0.0: rollout, 0.5: dataclasses.replace(rollout, scores=rollout.scores * is_even)}
    rows = [{"tied_groups": share, "model": args.model, "seconds": []} for share in batches]
    for _ in range(args.rounds):
        for row, batch in zip(rows, batches.values(), strict=True):
            start, metrics = now(), trainer.update(batch)
            row["seconds"].append(round(now() - start, 2))
            assert metrics["tied_groups"] == row["tied_groups"]
    print(*rows, sep="\n")
    if args.results:
        results.write(args.results, machine(), rows)


if __name__ == "__main__":
    main()
