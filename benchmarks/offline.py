"""The main job with no download: a GPT-2 made here learns a reward, and a large one is timed."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from benchmarks import trainer
from benchmarks.recording import machine
from benchmarks.suite import GPT2
from rlhf_ext import _cli
from rlhf_ext._bench import results
from rlhf_ext._data import OPENINGS, read_prompts
from rlhf_ext.train import PPOConfig

SMALL = {"n_layer": 2, "n_embd": 128, "n_head": 2}
STEPS = 30
LEAST_GAIN = 3.0  # In rewarded words a response, of 20.


def early_words(prompts: Sequence[str], responses: Sequence[str]) -> list[int]:
    """The reward: how many words begin with a letter from a to f."""
    return [sum("a" <= word[0] <= "f" for word in text.split()) for text in responses]


def save_model(folder: Path, vocabulary: int = 0, **sizes: int) -> str:
    """Saves a random GPT-2, whose tokens are the built-in prompts' words and then fillers."""
    known = {word for prompt in read_prompts(OPENINGS) for word in prompt.text.split()}
    words = ["<eos>", *sorted(known)]
    words += [f"#{number}" for number in range(len(words), vocabulary)]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<eos>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(words), bos_token_id=0, eos_token_id=0, **sizes)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


def learn(folder: Path, bf16: bool = True) -> dict[str, Any]:
    """Runs `rlhf-ext train`, and fails unless the score rises."""
    flags = {
        "model": save_model(folder / "small", **SMALL),
        "out": folder / "run",
        "reward": "benchmarks.offline:early_words",
        "steps": STEPS,
        "learning-rate": 2e-3,
        "beta": 0.05,
        "cut-off": "score",
        "eval-episodes": 0,
    }
    given = [f"--{name}={value}" for name, value in flags.items()]
    if _cli.main(["train", *given, *["--bf16"] * bf16, "--stop-strings"]):
        raise SystemExit("training failed")
    lines = (folder / "run" / "metrics.jsonl").read_text("utf-8").splitlines()
    scores = [round(json.loads(line)["score"], 2) for line in lines]
    print("scores:", *scores)
    if not statistics.fmean(scores[-3:]) > statistics.fmean(scores[:3]) + LEAST_GAIN:
        raise SystemExit(f"the score did not rise by {LEAST_GAIN}")
    return {"scores": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        described = machine() | learn(Path(folder))
        if args.results:
            results.write(args.results, described, [])
        config = PPOConfig(steps=5, batch_size=64, max_response_tokens=64, bf16=True)
        rows = trainer.compare(save_model(Path(folder, "full"), GPT2), config)
    if args.results:
        results.write(args.results, described, rows)


if __name__ == "__main__":
    main()
