"""A trainer's state as one safetensors file: tensors, and JSON in its header. Nothing is pickled.

`weight/NAME` is a trained weight. `exp_avg/NAME`, `exp_avg_sq/NAME` and `step/NAME` are Adam's.
"""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rlhf_ext.train._adam import MOMENTS
from rlhf_ext.train._files import check_version, replacing

if TYPE_CHECKING:
    from rlhf_ext.train._ppo import PPOTrainer

_FORMAT_VERSION = 1
_HEADER_KEY = "rlhf_ext"
_SAMPLED = 1024


def _fingerprint(trainer: "PPOTrainer") -> str:
    """Of the starting model, from a spread of each weight's entries, whatever their order."""
    digests = []
    for weight in trainer._reference.model.parameters():
        entries = weight.flatten()[:: max(weight.numel() // _SAMPLED, 1)]
        digests.append(hashlib.sha256(entries.float().cpu().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def save(trainer: "PPOTrainer", path: Path) -> None:
    from safetensors.torch import save_file

    adam = trainer._adam
    if adam.steps != trainer._step * trainer.config.epochs:
        raise RuntimeError("an update failed halfway, so there is no whole step to save")

    def write() -> None:
        tensors: dict[str, torch.Tensor] = {}
        for name, weight in adam.weights.items():
            tensors[f"weight/{name}"] = weight
            tensors |= {f"{key}/{name}": held for key, held in adam.moments(name).items()}
        state = {
            "format": _FORMAT_VERSION,
            "step": trainer._step,
            "rollouts": trainer._rollouts,
            "beta": trainer._controller.beta,
            "starting_model": _fingerprint(trainer),
            "config": dataclasses.asdict(trainer.config),
        }
        tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
        with replacing(path) as new:
            save_file(tensors, new, {_HEADER_KEY: json.dumps(state)})

    trainer._ranks.on_main(write)


def _open(path: Path) -> tuple[Any, dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    try:
        file = safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole checkpoint: {error}") from error
    if _HEADER_KEY not in (file.metadata() or {}):
        raise ValueError(f"{path} is not a checkpoint of PPOTrainer")
    state = json.loads(file.metadata()[_HEADER_KEY])
    check_version(path, state["format"], _FORMAT_VERSION)
    return file, state


def step_of(path: Path) -> int:
    return _open(path)[1]["step"]


@torch.no_grad()
def load(trainer: "PPOTrainer", path: Path) -> None:
    adam = trainer._adam
    with trainer._ranks.together():  # All is checked before anything changes.
        file, state = _open(path)
        trainer.config._check_continues(state["config"])
        if state["starting_model"] != _fingerprint(trainer):
            raise ValueError(
                f"{path} is of a run that started from other weights: the trainer must be built on "
                "the starting model, which the KL is measured against"
            )
        stored = set(file.keys())
        names = {key.removeprefix("weight/") for key in stored if key.startswith("weight/")}
        if differing := names ^ set(adam.weights):
            raise ValueError(f"{path} trains other weights than this model does: {min(differing)}")

    for name, weight in adam.weights.items():
        weight.copy_(file.get_tensor(f"weight/{name}"))
        held = (key for key in MOMENTS if f"{key}/{name}" in stored)
        adam.set_moments(name, {key: file.get_tensor(f"{key}/{name}") for key in held})
    trainer._step, trainer._rollouts = state["step"], state["rollouts"]
    trainer._controller.beta = state["beta"]
    adam.steps = state["step"] * trainer.config.epochs
    adam.reset()
