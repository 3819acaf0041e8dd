"""How far bfloat16 moves the log-probs of the output layer and of the trainer, against limits."""

import argparse
import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf_ext
from benchmarks.offline import save_model
from benchmarks.recording import DEVICE
from rlhf_ext._data import OPENINGS, read_prompts
from rlhf_ext.train import PPOConfig, PPOTrainer

MODELS = ("distilbert/distilgpt2", "openai-community/gpt2")
OBJECTIVES = ("ppo", "gspo", "cispo", "sapo", "dppo")
Figure = tuple[str, float, float]  # Its name, its value, and the most that its size may be.


def stand_in(folder: Path) -> tuple[Any, Any]:
    """A random GPT-2 whose logits lie near -100, as the real one's do."""
    name = save_model(folder, n_layer=2, n_embd=128, n_head=2)
    model = AutoModelForCausalLM.from_pretrained(name)
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 200
        model.lm_head.weight[:, 0] = -0.5 + model.lm_head.weight[:, 0] / 20
    return model, AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def layer_errors(model: Any, tokenizer: Any) -> Iterator[Figure]:
    """The rms error of `linear_logprobs` under autocast, against float64."""
    text = " ".join(prompt.text for prompt in read_prompts(OPENINGS))
    ids = tokenizer(text, verbose=False)["input_ids"]
    tokens = torch.tensor(ids[:1024], device=DEVICE).view(8, 128)
    hidden, weight = model.transformer(tokens).last_hidden_state[:, :-1], model.lm_head.weight
    exact = rlhf_ext.reference.linear_logprobs(hidden.double(), weight.double(), tokens[:, 1:])
    for unrounded, limit in ((False, 0.025), (True, 0.005)):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            found = rlhf_ext.linear_logprobs(
                hidden, weight, tokens[:, 1:], float32_logits=unrounded
            )
        name = "rms error of linear_logprobs" + ", float32_logits" * unrounded
        yield name, (found - exact).square().mean().sqrt().item(), limit


def first_steps(model: Any, tokenizer: Any, batch_size: int) -> Iterator[Figure]:
    """The worst of each metric over a first epoch of each objective, each with its own seed."""
    steps = []
    for seed, objective in enumerate(OBJECTIVES):
        config = PPOConfig(
            bf16=True, epochs=1, objective=objective, seed=seed, batch_size=batch_size
        )
        trainer = PPOTrainer(
            copy.deepcopy(model), tokenizer, lambda _, texts: list(map(len, texts)), config
        )
        steps.append(next(trainer.train(read_prompts(OPENINGS))))
    for name, limit in (("clip_fraction", 0), ("sampler_gap", 0.03), ("kl", 0.05)):
        yield f"first step's {name}", max((step[name] for step in steps), key=abs), limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--batch-size", type=int, default=PPOConfig.batch_size)
    parser.add_argument("--offline", action="store_true", help="use only models that are at hand")
    args = parser.parse_args()

    models = {}
    for name in args.models:
        try:
            models[name] = [
                kind.from_pretrained(name, local_files_only=args.offline)
                for kind in (AutoModelForCausalLM, AutoTokenizer)
            ]
        except OSError:
            print(f"{name} is not at hand")
    if not models:
        with tempfile.TemporaryDirectory() as folder:
            models["a random stand-in"] = stand_in(Path(folder))

    missed = 0
    for name, (model, tokenizer) in models.items():
        model.to(DEVICE).eval()
        for what, value, limit in (
            *layer_errors(model, tokenizer),
            *first_steps(model, tokenizer, args.batch_size),
        ):
            missed += (over := not abs(value) <= limit)
            print(f"{name:<24}{what:<46}{value:8.4f}  {'OVER' if over else 'within'} {limit}")
    raise SystemExit(missed and f"{missed} figures are over their limits")


if __name__ == "__main__":
    main()
