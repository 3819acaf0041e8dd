"""Sampling episodes of four turns: by our trainer, and by the tool loop of TRL's GRPOTrainer.

So that both do the same work, every reply has the same length, and is taken for a call of the tool
whatever it says. The fourth is the last.
"""

import argparse
import contextlib
import os
import re
import string
import tempfile
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.recording import DEVICE, machine
from benchmarks.shares import now
from rlhf_ext._bench import results
from rlhf_ext._data import OPENINGS, read_prompts
from rlhf_ext.train import PPOConfig, PPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS, GROUP_SIZE, LIMIT = 4, 8, 1024
WORDS = " ".join(prompt.text for prompt in read_prompts(OPENINGS)).split()


def read(page: int) -> str:
    """Reads a page of a book.

    Args:
        page: the page's number.
    """
    return f"Page {page}: {' '.join(WORDS[100 * page :][:32])}"


def load() -> tuple[Any, Any]:
    """The model, and its tokenizer with Qwen 2.5's template."""
    template = Path(trl.__file__).with_name("chat_templates") / "qwen2_5.jinja"
    tokenizer = AutoTokenizer.from_pretrained(MODEL, chat_template=template.read_text())
    trl.chat_template_utils.add_response_schema(tokenizer)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE), tokenizer


def call_whatever_is_said(tokenizer: Any) -> None:
    def parse(ids: list[int], *, prefix: list[int], tools: Any = None) -> dict[str, Any]:
        page = 1 + max(map(int, re.findall(r"Page (\d): ", tokenizer.decode(prefix))), default=0)
        call = {"type": "function", "function": {"name": "read", "arguments": {"page": page}}}
        message = {"role": "assistant", "content": tokenizer.decode(ids)}
        return message | ({"tool_calls": [call]} if page < TURNS else {})

    tokenizer.parse_response = parse


def no_reward(completions: list[Any], **_: Any) -> list[float]:
    return [0.0] * len(completions)


def ours(prompts: list[Any], reply_tokens: int) -> Any:
    """Each side returns a function that samples, and gives the prompts' and the episodes' ids."""
    model, tokenizer = load()
    # Nearly every token has one of these characters.
    stops = {"stop_strings": tuple(string.printable), "stop_from": reply_tokens - 1}
    config = PPOConfig.preset(
        "reasoning", beta=0, max_response_tokens=LIMIT, stop_at_eos=False, **stops
    )
    trainer = PPOTrainer(model, tokenizer, no_reward, config, tools=[read])
    call_whatever_is_said(tokenizer)

    def sample() -> tuple[list[int], list[list[int]], float]:
        rollout = trainer.rollout(prompts)
        episodes = [row[seen] for row, seen in zip(rollout.tokens, rollout._attended, strict=True)]
        return rollout.prompt_ids[0], episodes, rollout.mask.sum().item()

    return sample


def theirs(prompts: list[Any], reply_tokens: int, folder: str) -> Any:
    model, tokenizer = load()
    config = trl.GRPOConfig(
        folder,
        use_cpu=DEVICE.type == "cpu",
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        per_device_train_batch_size=GROUP_SIZE * len(prompts),
        num_generations=GROUP_SIZE,
        max_completion_length=LIMIT,
        generation_kwargs={"min_new_tokens": reply_tokens, "max_new_tokens": reply_tokens},
    )
    data = Dataset.from_dict({"prompt": prompts})
    given = {"train_dataset": data, "processing_class": tokenizer, "tools": [read]}
    trainer = trl.GRPOTrainer(model, no_reward, config, **given)
    call_whatever_is_said(tokenizer)
    generate, found = trainer._generate, []

    def generate_and_leave(*arguments: Any) -> None:
        found[:] = generate(*arguments)
        raise InterruptedError  # The rest of the step is not sampling.

    trainer._generate = generate_and_leave

    def sample() -> tuple[list[int], list[list[int]], float]:
        with contextlib.suppress(InterruptedError):
            rows = [{"prompt": prompt} for prompt in prompts for _ in range(GROUP_SIZE)]
            trainer._generate_and_score_completions(rows)
        return found[0][0], found[1], sum(map(sum, found[2]))

    return sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--reply-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    texts = (" ".join(WORDS[500 + 50 * at :][:32]) for at in range(args.prompts))
    prompts = [[{"role": "user", "content": text}] for text in texts]

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        sides = {"rlhf_ext": ours(prompts, args.reply_tokens)}
        sides["TRL"] = theirs(prompts, args.reply_tokens, folder)
        for side, sample in sides.items():
            seconds = []
            for _ in range(args.rounds):
                start = now()
                prompt, episodes, written = sample()
                seconds.append(round(now() - start, 2))
            if written < len(episodes) * TURNS * args.reply_tokens:
                raise SystemExit(f"{side} wrote only {written} tokens")
            work = {"episodes": len(episodes), "prompt_tokens": len(prompt), "written": written}
            work["tokens"] = sum(map(len, episodes))
            rows.append({"by": side, **work, "seconds": seconds, "trl": trl.__version__})
            print(rows[-1], flush=True)
    if args.results:
        results.write(args.results, machine(), rows)


if __name__ == "__main__":
    main()
