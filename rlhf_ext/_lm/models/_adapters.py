"""LoRA adapters, by peft."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext._errors import UserValueError, require

# With alpha fixed, the best learning rate hardly depends on the rank.
_ALPHA = 32


def peft() -> Any:
    """Imports peft, or says how to install it."""
    require("train", "peft")
    return importlib.import_module("peft")


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


@contextlib.contextmanager
def _new_adapter(model: Any, rank: int, seed: int, **options: Any) -> Iterator[Any]:
    """Gives an adapter's config. Inside the block, its random half depends on `seed` alone."""
    from transformers import Conv1D

    if has_adapter(model):
        raise UserValueError("lora_rank must be none, as the model has an adapter already")
    if Path(model.name_or_path).is_dir() and model.name_or_path:
        model.name_or_path = str(Path(model.name_or_path).resolve())  # The adapter will name it.
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    config = peft().LoraConfig(
        r=rank, lora_alpha=_ALPHA, target_modules="all-linear", fan_in_fan_out=transposed, **options
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield config


def add_adapter(model: Any, rank: int, seed: int) -> None:
    """Freezes a language model, and adds an adapter to it in place."""
    with _new_adapter(model, rank, seed, task_type="CAUSAL_LM") as config:
        model.add_adapter(config)


def with_adapter(model: Any, rank: int, seed: int, head: nn.Module | None = None) -> Any:
    """Like `add_adapter`, but returns peft's wrapper, which can merge the adapter into the model.

    `head` gets no adapter, and is trained whole.
    """
    names = [name for name, module in model.named_modules() if module is head]
    options = {"exclude_modules": names} if head else {"task_type": "CAUSAL_LM"}
    with _new_adapter(model, rank, seed, **options) as config:
        wrapped = peft().get_peft_model(model, config)
    if head:
        head.requires_grad_(True)
    return wrapped


def effective_weights(model: nn.Module) -> Iterator[Tensor]:
    """The weights that decide the model's results: all but the random half of a new adapter."""
    weights = dict(model.named_parameters())
    for name, weight in weights.items():
        other_half = weights.get(name.replace(".lora_A.", ".lora_B."), weight)
        if other_half is weight or other_half.any():
            yield weight
