"""A whole step of TRL's GRPOTrainer, with our patch and without. Each has a process of its own."""

import argparse
import collections
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.recording import DEVICE, MB, machine
from benchmarks.shares import measuring, now
from benchmarks.versus_trl import DISTILGPT2, GROUP_SIZE, LEARNING_RATE, prompts_of
from rlhf_ext._bench import results


class Case(NamedTuple):
    model: str
    prompts: int
    prompt_tokens: int
    response_tokens: int
    micro_batch: int
    lora: bool = False  # With TRL's default gradient checkpointing.


CASES = {
    "distilgpt2, 4 prompts of 128, 8 responses of 64 to each": Case(DISTILGPT2, 4, 128, 64, 4),
    "SmolLM2-135M with LoRA, 2 prompts of 128, 8 responses of 256 to each": Case(
        "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 128, 256, 8, lora=True
    ),
}


def trainer_of(case: Case, steps: int, folder: str) -> Any:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(case.model)
    tokenizer.pad_token = tokenizer.eos_token
    texts = tokenizer.batch_decode(prompts_of(tokenizer, case.prompts, case.prompt_tokens))
    never = [tokenizer.convert_tokens_to_ids("Ā")]  # The byte 0, so that no response ends early.
    config = GRPOConfig(
        folder,
        use_cpu=DEVICE.type == "cpu",
        bf16=False,
        model_init_kwargs={"dtype": torch.float32},
        gradient_checkpointing=case.lora,
        report_to="none",
        save_strategy="no",
        max_steps=steps,
        learning_rate=LEARNING_RATE,
        beta=0.0,
        disable_dropout=True,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=case.micro_batch,
        gradient_accumulation_steps=case.prompts * GROUP_SIZE // case.micro_batch,
        max_completion_length=case.response_tokens,
        generation_kwargs={"eos_token_id": never},
    )
    trainer = GRPOTrainer(
        case.model,
        lambda completions, **_: torch.rand(len(completions)).tolist(),  # No group ties.
        config,
        train_dataset=Dataset.from_dict({"prompt": texts}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, target_modules="all-linear") if case.lora else None,
    )
    trainer.eos_token_ids = never
    return trainer


def measured(case: Case, steps: int, is_patched: bool) -> dict[str, Any]:
    import trl

    from rlhf_ext.integrations import call_counts
    from rlhf_ext.integrations.trl import patch

    if is_patched:
        patch(devices=[DEVICE.type])
    ends, spent = [], collections.defaultdict[str, float](float)

    class Clock(TrainerCallback):
        """The first step has short responses. It makes Adam's state, and starts the clock."""

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if not ends:
                trainer.generation_config.max_new_tokens = case.response_tokens
                spent.clear()
            ends.append(now())

    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(case, steps + 1, folder)
        trainer.generation_config.max_new_tokens = 2
        trainer.add_callback(Clock())
        parts = [(trainer, "_generate", "sampling"), (trainer, "compute_loss", "forward")]
        with measuring([*parts, (trainer.accelerator, "backward", "backward")], spent):
            trainer.train()
    assert not any(any(counts["left"].values()) for counts in call_counts().values())
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident
    seconds = {
        part: round(x / steps, 2) for part, x in (spent | {"step": ends[-1] - ends[0]}).items()
    }
    return {"seconds": seconds, "peak_mb": round(peak / MB), "version": trl.__version__}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", help="their numbers, from 0")
    parser.add_argument("--steps", type=int, default=1, help="that are timed")
    parser.add_argument("--side", choices=["patched", "TRL"], help=argparse.SUPPRESS)
    parser.add_argument("--results", type=Path, metavar="FILE")
    args, rows = parser.parse_args(), []
    for number in args.cases or range(len(CASES)):
        name, case = list(CASES.items())[number]
        if args.side:
            print("\n" + json.dumps(measured(case, args.steps, args.side == "patched")))
            return
        sides, quiet = {}, os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        for side in ("patched", "TRL"):
            flags = f"--cases={number}", f"--steps={args.steps}", f"--side={side}"
            command = [sys.executable, "-m", "benchmarks.trl_patch", *flags]
            output = subprocess.check_output(command, env=quiet, text=True)
            sides[side] = json.loads(output.splitlines()[-1])
            print(name, side, sides[side], flush=True)
        rows.append({"case": name, "steps": args.steps, "contenders": sides})
    if args.results:
        results.write(args.results, machine(), rows)


if __name__ == "__main__":
    main()
