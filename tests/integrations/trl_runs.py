"""Short runs of TRL's trainers on toy models.

On two ranks, `python -m tests.integrations.trl_runs FOLDER` compares them patched and not.
"""

import contextlib
import os
import sys

import peft
import torch
import trl
from datasets import Dataset

from rlhf_ext.integrations import call_counts
from rlhf_ext.integrations import trl as adapter
from tests.train import toys

SAMPLING = {"num_generations": 4, "max_completion_length": 6, "temperature": 0.8}
PAIRS = {"prompt": toys.PROMPTS, "chosen": [" good cat"] * 4, "rejected": [" bad"] * 4}
# Four groups in each optimiser step, which TRL scatters over four micro-batches.
SCATTERED = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "beta": 0.0}


def goodness(prompts, completions, **_):
    return list(map(float, toys.goodness(prompts, completions)))


def tied_for_dogs(prompts, completions, **_):
    scores = goodness(prompts, completions)
    return [0.0 if "dog" in prompt else x for prompt, x in zip(prompts, scores, strict=True)]


def trainer_of(method, start, out, reward=goodness, lora=False, arguments=None, **settings):
    is_online = method in ("GRPO", "RLOO")
    usual = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    # Adam would blow the rounding of a gradient near 0 up to a whole step.
    usual |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "max_steps": 2}
    usual |= {"disable_dropout": True, **(SAMPLING if is_online else {})}
    config = getattr(trl, f"{method}Config")(str(out), **usual | settings)
    torch.manual_seed(0)
    given = {"args": config, "processing_class": toys.tokenizer()}
    given["train_dataset"] = Dataset.from_dict({"prompt": toys.PROMPTS * 2} if is_online else PAIRS)
    given["peft_config"] = peft.LoraConfig(r=2, target_modules="all-linear") if lora else None
    given |= {"reward_funcs": reward} if is_online else {}
    return getattr(trl, f"{method}Trainer")(start, **given | (arguments or {}))


def trained(*given, metrics=("loss", "kl", "entropy"), **options):
    """The change in each weight, and the last metrics."""
    trainer = trainer_of(*given, **options)
    before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    trainer.train()
    logged = {key: value for row in trainer.state.log_history for key, value in row.items()}
    found = {key: logged[key] for key in metrics if key in logged}
    return {name: x - before[name] for name, x in trainer.model.state_dict().items()}, found


@contextlib.contextmanager
def patched(**options):
    """Gives a dict that gets the block's counts: the served calls, and the reasons for others."""
    before, counts = call_counts(), {}
    adapter.patch(**options)
    try:
        yield counts
    finally:
        adapter.unpatch()
    for name, own in call_counts().items():
        old = before.get(name, {"served": 0, "left": {}})
        left = [why for why, n in own["left"].items() if n > old["left"].get(why, 0)]
        counts[name.removeprefix("trl.")] = own["served"] - old["served"], left


def assert_same_update(*given, **options):
    """Returns the patched run's counts."""
    expected, their_metrics = trained(*given, **options)
    with patched(sampling=False) as counts:
        found, metrics = trained(*given, **options)
    largest = max(change.abs().max() for change in expected.values())
    assert largest > 1e-3
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=min(1e-6, 1e-4 * largest))
    torch.testing.assert_close(metrics, their_metrics, rtol=1e-4, atol=1e-6)
    return counts


if __name__ == "__main__":
    options = SCATTERED | {"ddp_backend": "gloo", "gradient_accumulation_steps": 2}
    options |= {"metrics": ["loss", "reward"], "max_steps": 3, "reward": tied_for_dogs}
    counts = assert_same_update("GRPO", f"{sys.argv[1]}/start", sys.argv[1], **options)
    assert counts["groups_together"] == (3, [])
    with patched() as counts:
        trained("GRPO", f"{sys.argv[1]}/start", sys.argv[1], **options)
    assert counts["generate"] == (3, [])
    print(f"rank {os.environ['RANK']} of {torch.distributed.get_world_size()} agrees")
