"""Our trainer and TRL's on the same work, by PPO or GRPO. Each side has a process of its own."""

import argparse
import copy
import dataclasses
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)

from benchmarks.recording import DEVICE, MB, machine
from benchmarks.shares import now, parts_measured
from rlhf_ext._bench import results
from rlhf_ext._data import OPENINGS, read_prompts
from rlhf_ext._lm import Classifier
from rlhf_ext.train import PPOConfig, PPOTrainer

LEARNING_RATE, TEMPERATURE = 1e-6, 0.7
DISTILGPT2 = "distilbert/distilgpt2"
GROUP_SIZE, GRPO_BETA = 8, 0.04


def prompts_of(tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """Stretches of real text, which begin differently."""
    text = " ".join(prompt.text for prompt in read_prompts(OPENINGS))
    ids = tokenizer(text, verbose=False)["input_ids"]
    return [ids[start : start + length] for start in range(count)]


def setting(args: argparse.Namespace) -> tuple[Any, Any, Any, list[list[int]]]:
    """Loads the policy, its tokenizer, a reward model of its size, and prompts of one length."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    reward = AutoModelForSequenceClassification.from_pretrained(
        args.model, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
    )
    prompts = prompts_of(tokenizer, args.batch_size, args.prompt_tokens)
    return policy.to(DEVICE), tokenizer, reward.to(DEVICE), prompts


def ours(args: argparse.Namespace) -> dict[str, Any]:
    policy, tokenizer, scorer, prompts = setting(args)
    config = PPOConfig(
        steps=args.steps + 1,
        batch_size=args.batch_size,
        epochs=args.epochs,
        learning_rate=LEARNING_RATE,
        temperature=TEMPERATURE,
        max_response_tokens=args.response_tokens,
        stop_at_eos=False,  # TRL always samples to the limit.
        cut_off="score",
    )
    if args.grpo:
        groups: dict[str, Any] = {"advantage": "grpo", "samples_per_prompt": GROUP_SIZE}
        config = dataclasses.replace(config, **groups, beta=GRPO_BETA, target_kl=None)
    trainer = PPOTrainer(policy, tokenizer, Classifier(scorer, tokenizer, config), config)
    ends, parts = [], []
    with parts_measured(trainer) as spent:
        for metrics in trainer.train(tokenizer.batch_decode(prompts)):
            assert metrics["response_tokens"] == args.response_tokens
            ends.append(now())
            parts.append(dict(spent))
            spent.clear()
    profile = {part: round(statistics.fmean(p[part] for p in parts[1:]), 3) for part in parts[0]}
    return {"ends": ends, "profile": profile}


def trl(args: argparse.Namespace) -> dict[str, Any]:
    import trl

    ends = []

    class Clock(TrainerCallback):
        """Records the time at which each step ends."""

        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(now())

    with tempfile.TemporaryDirectory() as folder:
        common = {
            "output_dir": folder,
            "use_cpu": DEVICE.type == "cpu",
            "bf16": False,
            "gradient_checkpointing": False,
            "report_to": "none",
            "save_strategy": "no",
            "per_device_train_batch_size": args.batch_size,
            "learning_rate": LEARNING_RATE,
            "temperature": TEMPERATURE,
        }
        trainer = (trl_grpo if args.grpo else trl_ppo)(args, common)
        trainer.add_callback(Clock())
        trainer.train()
    # GRPOTrainer counts each epoch as a step.
    return {
        "ends": ends[args.epochs - 1 :: args.epochs] if args.grpo else ends,
        "version": trl.__version__,
    }


def trl_ppo(args: argparse.Namespace, common: dict[str, Any]) -> Any:
    from datasets import Dataset
    from trl.experimental import ppo

    policy, tokenizer, scorer, prompts = setting(args)
    config = ppo.PPOConfig(
        **common,
        num_sample_generations=0,
        total_episodes=args.batch_size * (args.steps + 1),
        local_rollout_forward_batch_size=args.batch_size,
        num_ppo_epochs=args.epochs,
        response_length=args.response_tokens,
    )
    data = Dataset.from_dict({"input_ids": prompts})
    models = {"model": policy, "ref_model": copy.deepcopy(policy), "reward_model": scorer}
    models["value_model"] = copy.deepcopy(scorer)
    return ppo.PPOTrainer(config, tokenizer, **models, train_dataset=data, eval_dataset=data)


def trl_grpo(args: argparse.Namespace, common: dict[str, Any]) -> Any:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    policy, tokenizer, scorer, prompts = setting(args)
    config = GRPOConfig(
        **common,
        max_steps=args.epochs * (args.steps + 1),
        num_iterations=args.epochs,
        num_generations=GROUP_SIZE,
        beta=GRPO_BETA,
        disable_dropout=True,  # As in our trainer.
        max_completion_length=args.response_tokens,
        generation_kwargs={"min_new_tokens": args.response_tokens},
    )
    data = Dataset.from_dict({"prompt": tokenizer.batch_decode(prompts)})
    tokenizers = {"processing_class": tokenizer, "reward_processing_classes": tokenizer}
    return GRPOTrainer(policy, scorer, config, train_dataset=data, **tokenizers)


SIDES: dict[str, Callable[[argparse.Namespace], dict[str, Any]]] = {"rlhf_ext": ours, "TRL": trl}


def save_tiny_model(folder: str) -> None:
    """Saves a GPT-2 of two narrow layers, with the whole vocabulary."""
    config = AutoConfig.from_pretrained(DISTILGPT2, n_embd=64, n_head=2, n_layer=2)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DISTILGPT2).save_pretrained(folder)


def measured(side: str, args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        if args.model == "tiny":
            save_tiny_model(folder)
        place = {"model": folder} if args.model == "tiny" else {}
        row = SIDES[side](argparse.Namespace(**vars(args) | place))
    ends = row.pop("ends")  # The first step, which also makes Adam's state, only starts the clock.
    steps = [end - start for start, end in itertools.pairwise(ends)]
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident
    work = {key: value for key, value in vars(args).items() if key not in ("side", "results")}
    seconds = [round(step, 2) for step in steps]
    return {"by": side, **work, "seconds": seconds, "peak_mb": round(peak / MB), **row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DISTILGPT2, help="a name, a folder, or tiny")
    sizes = {"batch-size": 16, "prompt-tokens": 32, "response-tokens": 24, "epochs": 4, "steps": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--grpo", action="store_true", help="needs TRL's newest, and PPO needs 1.12"
    )
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()
    if args.side:
        print("\n" + json.dumps(measured(args.side, args)))
        return

    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    rows = []
    for side in SIDES:
        command = [sys.executable, "-m", "benchmarks.versus_trl", *sys.argv[1:], "--side", side]
        output = subprocess.check_output(command, env=quiet, text=True)
        rows.append(json.loads(output.splitlines()[-1]))
        print(rows[-1])
    if args.results:
        results.write(args.results, machine(), rows)


if __name__ == "__main__":
    main()
