"""Loading and placing the models of transformers."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rlhf_ext import hf
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext._lm.models._adapters import PEFT_PREFIX, peft
from rlhf_ext._lm.models._bases import ADAPTER_CONFIG, GENERATION_CONFIG, base_of
from rlhf_ext._lm.models._leftovers import check_placed, is_in_trunk, no_place
from rlhf_ext._lm.models._merging import check_base, merged
from rlhf_ext._lm.models._multimodal import TextPart, decoder_name
from rlhf_ext._runs import MODEL, Ranks

CLASSIFIER = "AutoModelForSequenceClassification"
_CAUSAL_LM = "AutoModelForCausalLM"
_MULTIMODAL = "AutoModelForImageTextToText"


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
        if config := transformers.utils.find_adapter_config_file(name):
            base = base_of(Path(config).parent)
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


def _model(auto_class: str, name: str, new_head: bool, **options: Any) -> tuple[Any, set[str]]:
    """Loads a model, with any adapter merged into it. Also returns the weights that are missing.

    Raises if a stored weight finds no place. With `new_head`, those of a head may be left.
    """
    import transformers

    with _found(name) as (place, base):
        if base:
            return _adapted(auto_class, place, base, new_head, **options)
        config = transformers.AutoConfig.from_pretrained(place)
        if auto_class == _CAUSAL_LM and _is_only_multimodal(config):
            auto_class = _MULTIMODAL
        model, found = getattr(transformers, auto_class).from_pretrained(
            place, dtype=torch.float32, output_loading_info=True, **options
        )
        if new_head or not found["missing_keys"]:  # Else the caller names the better cause.
            is_text_part = type(model.config) is config.sub_configs.get("text_config")
            check_placed(model, found["unexpected_keys"], only_trunk=new_head or is_text_part)
        return model, set(found["missing_keys"])


def _is_only_multimodal(config: Any) -> bool:
    """Whether the type has a class for images and text, but none for text alone."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    kind = type(config)
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING


def _adapted(
    auto_class: str, adapter: str, base: str, new_head: bool, **options: Any
) -> tuple[Any, set[str]]:
    """`_model` for an adapter."""
    from transformers import GenerationConfig
    from transformers.utils import has_file

    saved = peft().load_peft_weights(adapter, device="cpu")
    saved = {key.removeprefix(PEFT_PREFIX): weight for key, weight in saved.items()}
    heads = [saved[key] for key in saved if key.endswith(("score.weight", "classifier.weight"))]
    if auto_class == CLASSIFIER and heads:
        options = {"num_labels": min(map(len, heads)), **options}
    check_base(adapter, base)
    copies: set[str] = set()
    if auto_class == _CAUSAL_LM:
        config_of(base)  # Fetches the config, which `TextPart` reads from the disk.
        if part := TextPart.of(base):
            copies = part.copies_in(saved)
            if not all(map(part.has, saved.keys() - copies)):  # It was trained on the whole model.
                auto_class = _MULTIMODAL
    with quietly():  # The base lacks the head that the adapter brings.
        model, missing = _model(auto_class, base, new_head or auto_class == CLASSIFIER, **options)
    try:
        if auto_class == CLASSIFIER and not heads:  # It adapts the language model.
            _copy_trunk(_model(_CAUSAL_LM, adapter, new_head)[0], model)
        else:
            has_tokenizer = has_file(adapter, "tokenizer_config.json")
            tokens = len(load_tokenizer(adapter)) if has_tokenizer else 0
            model = merged(model, adapter, saved, copies, tokens)
    except (RuntimeError, KeyError, AttributeError) as error:
        raise ValueError(f"the adapter does not fit {base}: {error}") from error
    if model.can_generate() and has_file(adapter, GENERATION_CONFIG):
        model.generation_config = GenerationConfig.from_pretrained(adapter)
    model.name_or_path = adapter
    return model.requires_grad_(True), missing - set(saved)


def _copy_trunk(tuned: Any, classifier: Any) -> None:
    """Copies the layers under a language model's head into a classifier of the same type."""
    classifier.resize_token_embeddings(len(tuned.get_input_embeddings().weight))
    source, target = tuned.base_model, classifier.base_model
    if type(source) is not type(target):  # Only one of them is a multimodal model's text part.
        source, target = (one.get_submodule(decoder_name(one)) for one in (tuned, classifier))
    found = target.load_state_dict(source.state_dict(), strict=False)
    if found.unexpected_keys:
        raise RuntimeError(no_place(classifier, found.unexpected_keys))


def load(
    auto_class: str, name: str, device: torch.device, new_head: bool = False
) -> tuple[Any, Any]:
    """Loads a model in float32 with the transformers class `auto_class`, and its tokenizer.

    `new_head` says that a head with one output takes the place of any stored one.
    """
    options = {"num_labels": 1} if new_head and auto_class == CLASSIFIER else {}
    model, missing = _model(auto_class, name, new_head, **options)
    if options:
        missing = {key for key in missing if is_in_trunk(model, key)}
    if missing:
        kinds = model.config.architectures or [type(model).__name__]
        is_classifier = auto_class == CLASSIFIER and not new_head
        wanted = "a classifier" if is_classifier else "a causal language model"
        raise UserValueError(
            f"{name} must be {wanted}, but is a {kinds[0]} with no weights for {min(missing)}"
        )
    return model.to(device), load_tokenizer(name)


def load_causal_lm(name: str, device: torch.device, new_head: bool = False) -> tuple[Any, Any]:
    """Loads the language model with that name or folder in float32, and its tokenizer.

    `new_head` says that the caller adds a score head, so a stored one may be left.
    """
    if config_of(name).is_encoder_decoder:  # transformers would load its decoder alone.
        raise UserValueError(f"{name} must be a causal language model, but is an encoder-decoder")
    model, tokenizer = load(_CAUSAL_LM, name, device, new_head)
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
