"""Loading and placing the models of transformers."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rlhf_ext import hf
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext._lm.models._adapters import peft
from rlhf_ext._lm.models._merging import check_base, merged
from rlhf_ext._runs import MODEL, Ranks

ADAPTER_CONFIG = "adapter_config.json"
CLASSIFIER = "AutoModelForSequenceClassification"


def default_model() -> str:
    return "openai-community/gpt2" if torch.cuda.is_available() else "distilbert/distilgpt2"


@contextlib.contextmanager
def _found(name: str) -> Iterator[tuple[str, str | None]]:
    """Gives where the model `name` is, and its base if it is an adapter.

    What goes wrong in the block is reported as a failure to load it.
    """
    import transformers
    from safetensors import SafetensorError

    transformers.logging.disable_progress_bar()
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise UserValueError(f"could not load the model {name}: there is no such folder")
    if (Path(name) / MODEL).is_dir() and not (Path(name) / "config.json").exists():
        name = str(Path(name) / MODEL)  # The folder of a run stands for its result.
    try:
        base = None
        if transformers.utils.find_adapter_config_file(name):
            base = peft().PeftConfig.from_pretrained(name).base_model_name_or_path
            if not base or Path(base).resolve() == Path(name).resolve():
                raise ValueError(f"its {ADAPTER_CONFIG} names no base model")
        yield name, base
    except (OSError, ValueError, SafetensorError) as error:
        raise UserValueError(f"could not load the model {name}: {str(error)[:400]}") from error


def config_of(name: str) -> Any:
    """The config of the model `name`, or of its base if it is an adapter."""
    from transformers import AutoConfig

    with _found(name) as (place, base):
        return config_of(base) if base else AutoConfig.from_pretrained(place)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer
    from transformers.utils import has_file

    with _found(name) as (place, base):
        if base and not has_file(place, "tokenizer_config.json"):
            return load_tokenizer(base)
        tokenizer = AutoTokenizer.from_pretrained(place)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # Missing files give an empty one.
            raise ValueError("it has no tokenizer files")
        return tokenizer


def _model(auto_class: str, name: str, **options: Any) -> tuple[Any, set[str]]:
    """Loads a model, with any adapter merged into it. Also returns the weights that are missing."""
    import transformers

    with _found(name) as (place, base):
        if not base:
            model, found = getattr(transformers, auto_class).from_pretrained(
                place, dtype=torch.float32, output_loading_info=True, **options
            )
            return model, set(found["missing_keys"])
        saved = peft().load_peft_weights(place, device="cpu")
        saved = {key.removeprefix("base_model.model."): weight for key, weight in saved.items()}
        heads = [saved[key] for key in saved if key.endswith(("score.weight", "classifier.weight"))]
        if auto_class == CLASSIFIER and heads:
            options = {"num_labels": min(map(len, heads)), **options}
        check_base(place, base)
        with quietly():  # The base lacks the head that the adapter brings.
            model, missing = _model(auto_class, base, **options)
        try:
            if auto_class == CLASSIFIER and not heads:  # It adapts the language model.
                tuned = _model("AutoModelForCausalLM", place)[0]
                model.resize_token_embeddings(len(tuned.get_input_embeddings().weight))
                model.base_model.load_state_dict(tuned.base_model.state_dict(), strict=False)
            else:
                has_tokenizer = transformers.utils.has_file(place, "tokenizer_config.json")
                model = merged(
                    model, place, saved, len(load_tokenizer(place)) if has_tokenizer else 0
                )
        except (RuntimeError, KeyError, AttributeError) as error:
            raise ValueError(f"the adapter does not fit {base}: {error}") from error
        model.name_or_path = place
        return model.requires_grad_(True), missing - set(saved)


def load(
    auto_class: str, name: str, device: torch.device, new_head: bool = False
) -> tuple[Any, Any]:
    """Loads a model in float32 with the transformers class `auto_class`, and its tokenizer."""
    model, missing = _model(auto_class, name, **{"num_labels": 1} if new_head else {})
    kinds = model.config.architectures or [type(model).__name__]
    if missing and not new_head:
        wanted = "a classifier" if auto_class == CLASSIFIER else "a causal language model"
        raise UserValueError(
            f"{name} must be {wanted}, but is a {kinds[0]} with no weights for {min(missing)}"
        )
    return model.to(device), load_tokenizer(name)


def load_causal_lm(name: str, device: torch.device) -> tuple[Any, Any]:
    """Loads the language model with that name or folder in float32, and its tokenizer."""
    if config_of(name).is_encoder_decoder:  # transformers would load its decoder alone.
        raise UserValueError(f"{name} must be a causal language model, but is an encoder-decoder")
    model, tokenizer = load("AutoModelForCausalLM", name, device)
    with hf.without_cudnn_attention():
        hf.path_of_lm(model)  # Refuses one that is not causal.
    return model, tokenizer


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


def trainable(model: Any, ranks: Ranks) -> Any:
    """Checks that `model` can be trained, copies rank 0's weights to all ranks, and returns it."""
    if not isinstance(model, torch.nn.Module):
        raise UserTypeError(f"model must be a loaded causal LM, got {type(model).__name__}")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserValueError("model must have a weight to train, but all are frozen")
    if ranks.count > 1:
        ranks.copy_first(model.to(ranks.device))
    return model


def widen(model: Any) -> None:
    """Makes 16-bit weights float32 in place, as they would round Adam's small steps away.

    If only a LoRA adapter is trained, the base stays as it is: peft casts between the two.
    """
    weights = dict(model.named_parameters())
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    if any(weight.itemsize == 2 for weight in trained.values()):
        only_lora = all(".lora_" in name for name in trained)
        for tensor in trained.values() if only_lora else (*weights.values(), *model.buffers()):
            if tensor.dtype in (torch.bfloat16, torch.float16):
                tensor.data, tensor.grad = tensor.data.float(), None
