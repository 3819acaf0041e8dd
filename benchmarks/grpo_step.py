"""A GRPO step of a random GPT-2 in bfloat16: each part's time, and its waits for the GPU."""

import argparse
import collections
import contextlib
import statistics
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.offline import early_words, save_model
from benchmarks.recording import DEVICE
from benchmarks.shares import Meter, now, parts_measured
from benchmarks.suite import GPT2
from benchmarks.waits import counting_waits
from rlhf_ext._data import OPENINGS, read_prompts
from rlhf_ext.train import PPOConfig, PPOTrainer


def next_step(trainer: PPOTrainer, meter: Meter) -> dict[str, float]:
    """Takes a step. Returns by how much `meter` rose in each part, and in all."""
    steps = trainer.train(read_prompts(OPENINGS))
    with parts_measured(trainer, meter) as spent:
        start = meter()
        next(steps)
        whole = meter() - start
    return {**spent, "all else": whole - sum(spent.values()), "the whole step": whole}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"batch-size": 64, "response-tokens": 128, "layers": 12, "vocabulary": GPT2, "steps": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        name = save_model(Path(folder), args.vocabulary, n_layer=args.layers)
        model = AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
        tokenizer = AutoTokenizer.from_pretrained(name)
    config = PPOConfig.preset(
        "reasoning",
        bf16=True,
        batch_size=args.batch_size,
        max_response_tokens=args.response_tokens,
        micro_batch_size=None,
    )
    trainer = PPOTrainer(model, tokenizer, early_words, config)
    _, *timed = (next_step(trainer, now) for _ in range(args.steps + 1))
    # A step of its own, as the clock waits too.
    waits = collections.defaultdict(str)
    with counting_waits() if DEVICE.type == "cuda" else contextlib.nullcontext() as count:
        waits |= next_step(trainer, count) if count else {}

    print(f"{args.batch_size} responses of {args.response_tokens} tokens, in groups of 8")
    print(f"{'part':<32}{'ms':>10}{'waits':>8}")
    for part in timed[0]:
        median = statistics.median(step[part] for step in timed)
        print(f"{part:<32}{1000 * median:10.1f}{waits[part]:>8}")


if __name__ == "__main__":
    main()
