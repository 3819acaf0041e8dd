"""DAPO (Yu et al. 2025): a higher upper clip, no KL, and only groups that teach something.

python examples/arithmetic.py sums.jsonl && python examples/dapo.py sums.jsonl
"""

import json
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_ext.train import PPOConfig, PPOTrainer, Rollout

SETTINGS: dict[str, Any] = {"clip_high": 0.28, "beta": 0.0, "schedule": "constant", "epochs": 2}
TRIES = 10


def dynamic_sample(trainer: PPOTrainer, rows: Sequence[Any]) -> Rollout:
    """Samples until a batch is full of groups whose scores differ."""
    size, group = trainer.config.batch_size, trainer.config.samples_per_prompt
    kept: list[Rollout] = []
    for _ in range(TRIES):
        rollout = trainer.rollout(random.choices(rows, k=size // group))
        differs = rollout.advantages.any(1).view(-1, group).any(1)
        kept.append(rollout.select(differs.repeat_interleave(group)))
        if len((batch := Rollout.cat(kept)).scores) >= size:
            return batch.select(range(size))
    return batch if len(batch.scores) else rollout


def train(trainer: PPOTrainer, rows: Sequence[Any]) -> Iterator[dict[str, float]]:
    while trainer.step < trainer.config.steps:
        yield trainer.update(dynamic_sample(trainer, rows))


def correct(responses: list[str], answer: list[int]) -> list[bool]:
    return [f">{wanted}<" in text for text, wanted in zip(responses, answer, strict=True)]


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    sizes = {"steps": 5, "batch_size": 16, "max_response_tokens": 16, "lora_rank": 8}
    config = PPOConfig.preset("reasoning", stop_strings=("</answer>",), **sizes, **SETTINGS)
    sums = list(map(json.loads, Path(sys.argv[1]).read_text().splitlines()))
    for metrics in train(
        PPOTrainer(model, AutoTokenizer.from_pretrained(name), correct, config), sums
    ):
        print("step {step}: score {score:.2f}, tied groups {tied_groups:.0%}".format(**metrics))
