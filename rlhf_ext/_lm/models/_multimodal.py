"""Language models that are the text part of a multimodal one.

For some types, such as Qwen 3.5, `AutoModelForCausalLM` loads only the text part of a folder, and
gives its weights other names. That part is what is trained. It is put back when it is saved.
"""

import copy
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext._data import read_json
from rlhf_ext._lm.models._adapters import PEFT_PREFIX, peft
from rlhf_ext._lm.models._bases import lineage

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


def _name_in(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, found in model.named_modules() if found is module)


def decoder_name(model: Any) -> str:
    """The name of the module that holds the token embeddings and the layers of text."""
    return _name_in(model, model.get_input_embeddings()).rpartition(".")[0]


def _multimodal_base(name: str) -> Path | None:
    """The folder of the model `name`, or of its base, if that model is multimodal."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    for _, folder in lineage(name):
        if (folder / "config.json").exists():
            kind = read_json(folder / "config.json").get("model_type")
            return folder if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES else None
    return None


def may_have_lost_base(model: Any) -> bool:
    """Whether `model` is of a multimodal type, or its text part, and its base's folder is gone."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    whole_type = model.config.model_type.partition("_text")[0]
    if not model.name_or_path or whole_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return False
    return not any((folder / "config.json").exists() for _, folder in lineage(model.name_or_path))


def copy_processor(name: str, folder: Path) -> None:
    """Copies the processor files of the model `name` or its base, if it is multimodal."""
    from transformers.utils import cached_file

    if not _multimodal_base(name):
        return
    for source, _ in reversed(list(lineage(name))):  # An adapter's own replace its base's.
        for file in PROCESSOR_FILES:
            if found := cached_file(source, file, _raise_exceptions_for_missing_entries=False):
                shutil.copyfile(found, folder / file)


class TextPart:
    """Relates the text part of a multimodal model to the whole. It holds no weights."""

    def __init__(self, base: Path, config: Any, text_class: Any) -> None:
        """`base` and `config` are the whole model's folder and config."""
        from transformers import AutoModelForImageTextToText

        self._base, self._config = base, config
        with torch.device("meta"):
            text = text_class(copy.deepcopy(config.get_text_config()))
            whole = AutoModelForImageTextToText.from_config(copy.deepcopy(config))
        self._text_modules = [name for name, _ in text.named_modules()]
        self._whole_modules = [name for name, _ in whole.named_modules()]
        # The name in the whole model of each top module of the text part.
        own, theirs = decoder_name(text), decoder_name(whole)
        children = [name for name, _ in text.get_submodule(own).named_children()]
        self._names = {f"{own}.{child}": f"{theirs}.{child}" for child in children}
        head, their_head = (_name_in(one, one.get_output_embeddings()) for one in (text, whole))
        self._names[head] = their_head

    @classmethod
    def of(cls, name: str) -> "TextPart | None":
        """None unless `AutoModelForCausalLM` loads only a part of the model `name`, or its base."""
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

        if not (base := _multimodal_base(name)):
            return None
        config = AutoConfig.from_pretrained(base)
        causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        text_config = config.sub_configs.get("text_config")
        is_split = causal and causal.config_class is text_config
        return cls(base, config, causal) if is_split else None

    def matches(self, model: Any) -> bool:
        """Whether `model` is the text part, with no head but its own."""
        is_text = type(model.config) is type(self._config.get_text_config())
        return is_text and model.can_generate() and not hasattr(model, "score")

    def has(self, name: str) -> bool:
        """Whether the text part has a place for a module or weight of that name."""
        return any(f"{name}.".startswith(f"{top}.") for top in self._names)

    def renamed(self, name: str) -> str:
        """The whole model's name for a module or weight of the text part. Others are unchanged."""
        for own, theirs in self._names.items():
            if f"{name}.".startswith(f"{own}."):
                return theirs + name.removeprefix(own)
        return name

    def copies_in(self, adapter: Mapping[str, Tensor]) -> set[str]:
        """The names of the weights that `extend_adapter` added to an adapter."""
        pairs = ((name, self.renamed(name)) for name in adapter)
        return {
            other
            for own, other in pairs
            if other != own and other in adapter and torch.equal(adapter[own], adapter[other])
        }

    def save_whole(self, model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
        """Saves the whole model: the text part's `weights`, and all others from the base."""
        from transformers import AutoModelForImageTextToText

        config = copy.deepcopy(self._config)
        config.text_config = copy.deepcopy(model.config)
        config.tie_word_embeddings = getattr(model.config, "tie_word_embeddings", False)
        with torch.device("meta"):
            whole = AutoModelForImageTextToText.from_config(config, dtype=model.dtype)
        state = {self.renamed(name): weight for name, weight in weights.items()}
        if state:  # A trial has no weights.
            base, found = AutoModelForImageTextToText.from_pretrained(
                self._base, dtype="auto", output_loading_info=True
            )
            for name, weight in base.state_dict().items():
                if name not in state and name not in found["missing_keys"]:
                    state[name] = weight.to(model.dtype) if weight.is_floating_point() else weight
        whole.save_pretrained(folder, state_dict=state)

    def extend_adapter(self, folder: Path) -> None:
        """Makes a saved adapter of the text part fit the whole model too.

        peft renames nothing, and skips a weight that has no place. Each weight is therefore stored
        under both of its names, so that neither class loads the adapter to no effect.
        """
        from safetensors.torch import load, save_file

        if (path := folder / "adapter_model.safetensors").exists():
            weights = load(path.read_bytes())
            for name, weight in list(weights.items()):
                weights[PEFT_PREFIX + self.renamed(name.removeprefix(PEFT_PREFIX))] = weight.clone()
            save_file(weights, path, {"format": "pt"})
        config = peft().PeftConfig.from_pretrained(folder)
        if getattr(config, "target_modules", None):
            self._extend_targets(config)
            config.save_pretrained(folder)

    def _both(self, names: Iterable[str]) -> list[str]:
        return sorted({either for name in names for either in (name, self.renamed(name))})

    def _extend_targets(self, config: Any) -> None:
        """Makes an adapter's config choose the same modules in the whole model, and no others."""
        is_target = peft().tuners.tuners_utils.check_target_module_exists
        adapted = self._both(name for name in self._text_modules if is_target(config, name))
        is_pattern = isinstance(config.target_modules, str)
        config.target_modules = adapted if is_pattern else self._both(config.target_modules)
        config.exclude_modules = None
        matched = {n for n in self._text_modules + self._whole_modules if is_target(config, n)}
        config.exclude_modules = sorted(matched - set(adapted)) or None
        if getattr(config, "target_parameters", None):
            config.target_parameters = self._both(config.target_parameters)
        for field in ("rank_pattern", "alpha_pattern"):
            if pattern := getattr(config, field, None):
                pattern |= {self.renamed(name): value for name, value in pattern.items()}
