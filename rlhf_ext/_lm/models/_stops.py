"""Makes a saved model stop in `generate` at the tokens that ended its responses in training."""

import copy
import json
from pathlib import Path
from typing import Any

from rlhf_ext._data import read_json
from rlhf_ext._lm.models._bases import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    LINKED_BASE,
    REAL_BASE,
    base_of,
    local_folder,
)
from rlhf_ext._lm.text._chat import ChatTemplate


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def write_generation_config(model: Any, tokenizer: Any, folder: Path, chat: bool) -> None:
    """Writes the model's generation config, with the tokenizer's EOS among its stop tokens.

    With `chat`, so are the tokens that end a turn in the tokenizer's template, if it has one.
    """
    config = copy.deepcopy(model.generation_config)
    declared = _listed(config.eos_token_id)
    endings = ChatTemplate(tokenizer).endings if chat and tokenizer.chat_template else {}
    if added := {*_listed(tokenizer.eos_token_id), *endings} - set(declared):
        config.eos_token_id = declared + sorted(added)
    config.compile_config = None  # transformers does not save it either.
    config.to_json_file(folder / GENERATION_CONFIG)


def _stop_tokens(folder: Path) -> set[int]:
    """The tokens at which `generate` stops for the model in `folder`."""
    from transformers import GenerationConfig

    if (folder / GENERATION_CONFIG).exists():
        return set(_listed(read_json(folder / GENERATION_CONFIG).get("eos_token_id")))
    config = GenerationConfig.from_model_config(read_json(folder / "config.json"))
    return set(_listed(config.eos_token_id))


def name_base_that_stops(adapter: Path, destination: Path) -> None:
    """Makes the adapter name its real base, or a linked one if the real one lacks a stop token.

    `destination` is the folder to which the adapter will be moved.
    """
    named = base_of(adapter)
    base = local_folder(named)
    if not base or not (adapter / GENERATION_CONFIG).exists():
        return
    if not _stop_tokens(adapter) <= _stop_tokens(base):
        real = str(base.resolve()) if Path(named).is_dir() else named
        (adapter / REAL_BASE).write_text(real + "\n", "utf-8")
        named = str(destination.resolve() / LINKED_BASE)
    config = read_json(adapter / ADAPTER_CONFIG) | {"base_model_name_or_path": named}
    (adapter / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), "utf-8")
