"""LoRA adapters, by peft."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext._errors import UserValueError, require

PEFT_PREFIX = "base_model.model."  # Of each weight's name in an adapter's file.
# With alpha fixed, the best learning rate hardly depends on the rank.
LORA_ALPHA = 32
# peft refuses the `out_proj` of these types, whose kernels read its weight themselves.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def peft() -> Any:
    """Imports peft, or says how to install it."""
    require("train", "peft")
    return importlib.import_module("peft")


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _unadaptable(model: Any) -> list[str]:
    """The linear layers that an adapter would break, or that the model does not call."""
    is_mamba, names = model.config.model_type in _MAMBAS, []
    for name, module in model.named_modules():
        is_router = isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")
        if is_router or (is_mamba and name.endswith((".out_proj", ".dt_proj"))):
            names.append(name)
    return names


@contextlib.contextmanager
def _new_adapter(
    model: Any, rank: int, alpha: int, seed: int, head: nn.Module | None = None
) -> Iterator[Any]:
    """Gives an adapter's config. Inside the block, its random half depends on `seed` alone."""
    from transformers import Conv1D

    if has_adapter(model):
        raise UserValueError("lora_rank must be none, as the model has an adapter already")
    if Path(model.name_or_path).is_dir() and model.name_or_path:
        model.name_or_path = str(Path(model.name_or_path).resolve())  # The adapter will name it.
    left = _unadaptable(model)
    config = peft().LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules="all-linear",
        exclude_modules=left + [n for n, module in model.named_modules() if module is head] or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type=None if head else "CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield config
    # peft adapts the fused experts of some families only.
    fused = (name for name, w in model.named_parameters() if w.dim() == 3 and "expert" in name)
    if left := left + [name for name in fused if ".base_layer." not in name]:
        kinds = sorted({".".join(name.split(".")[-2:]) for name in left})
        warnings.warn(f"LoRA adapts every linear layer but {', '.join(kinds)}.", stacklevel=1)


def add_adapter(model: Any, rank: int, alpha: int, seed: int) -> None:
    """Freezes a language model, and adds an adapter to it in place."""
    with _new_adapter(model, rank, alpha, seed) as config:
        model.add_adapter(config)


def with_adapter(model: Any, rank: int, seed: int, head: nn.Module | None = None) -> Any:
    """Like `add_adapter`, but returns peft's wrapper, which can merge the adapter into the model.

    `head` gets no adapter, and is trained whole.
    """
    with _new_adapter(model, rank, LORA_ALPHA, seed, head) as config:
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
