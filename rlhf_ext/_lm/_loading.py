"""Loading, placing and saving the models of transformers."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rlhf_ext._data import replacing
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext._runs import MODEL, Ranks


def default_model() -> str:
    return "openai-community/gpt2" if torch.cuda.is_available() else "distilbert/distilgpt2"


def _pretrained(auto_class: str, name: str, **options: Any) -> Any:
    import transformers
    from safetensors import SafetensorError

    transformers.logging.disable_progress_bar()
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise UserValueError(f"could not load the model {name}: there is no such folder")
    if (Path(name) / MODEL).is_dir() and not (Path(name) / "config.json").exists():
        name = str(Path(name) / MODEL)  # The folder of a run stands for its result.
    try:
        return getattr(transformers, auto_class).from_pretrained(name, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise UserValueError(f"could not load the model {name}: {str(error)[:400]}") from error


def load_tokenizer(name: str) -> Any:
    tokenizer = _pretrained("AutoTokenizer", name)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # Missing files give an empty tokenizer.
        raise UserValueError(f"could not load the model {name}: it has no tokenizer files")
    return tokenizer


def load(auto_class: str, name: str, device: torch.device, **options: Any) -> tuple[Any, Any]:
    """Loads a model in float32 with the transformers class `auto_class`, and its tokenizer."""
    model = _pretrained(auto_class, name, dtype=torch.float32, **options)
    return model.to(device), load_tokenizer(name)


def load_causal_lm(name: str, device: torch.device) -> tuple[Any, Any]:
    """Loads the language model with that name or folder in float32, and its tokenizer."""
    return load("AutoModelForCausalLM", name, device)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the log messages of transformers, but for errors, inside the block."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def export(model: Any, tokenizer: Any, path: Path) -> None:
    """Saves a model and its tokenizer to the folder `path`, whole or not at all."""
    with replacing(path) as new:
        try:
            model.save_pretrained(new)
        except ValueError as error:  # As for a generation config that contradicts itself.
            raise UserValueError(f"could not save the model to {path}: {error}") from error
        tokenizer.save_pretrained(new)


def trainable(model: Any, ranks: Ranks) -> Any:
    """Checks that `model` can be trained, copies rank 0's weights to all ranks, and returns it."""
    if not isinstance(model, torch.nn.Module):
        raise UserTypeError(f"model must be a loaded causal LM, got {type(model).__name__}")
    dtypes = {weight.dtype for weight in model.parameters() if weight.requires_grad}
    if not dtypes:
        raise UserValueError("model must have a weight to train, but all are frozen")
    if dtypes & {torch.bfloat16, torch.float16}:
        warnings.warn(
            "The model has 16-bit weights, in which most of PPO's small updates are lost. Load it "
            "with dtype=torch.float32, and set bf16=True for the speed.",
            stacklevel=3,
        )
    if ranks.count > 1:
        ranks.copy_first(model.to(ranks.device))
    return model
