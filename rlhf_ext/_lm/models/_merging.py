"""Merges a saved adapter into its base model, and ties it to the weights that it was trained on."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext._lm.models._adapters import PEFT_PREFIX, peft
from rlhf_ext._lm.models._bases import base_of
from rlhf_ext._lm.models._leftovers import no_place
from rlhf_ext._runs import fingerprint

BASE_FINGERPRINT = "base_fingerprint.txt"


def _fingerprint_of(base: str | None) -> str | None:
    """Of the weights that a folder's files hold. None if `base` is no such folder."""
    from transformers.modeling_utils import load_state_dict

    folder = Path(base or "")
    files = [*folder.glob("*model*.safetensors")] or [*folder.glob("*model*.bin")]
    weights = (weight for file in files for weight in load_state_dict(str(file)).values())
    return fingerprint(weights) if base and files else None


def note_base(adapter: Path) -> None:
    """Writes, beside a saved adapter, which weights its base's folder holds."""
    if found := _fingerprint_of(base_of(adapter)):
        (adapter / BASE_FINGERPRINT).write_text(found + "\n", "utf-8")


def check_base(adapter: str, base: str) -> None:
    note = Path(adapter, BASE_FINGERPRINT)
    if note.exists() and _fingerprint_of(base) not in (None, note.read_text("utf-8").strip()):
        raise ValueError(
            f"the weights in {base} are not those that the adapter was trained on: restore them, "
            f"or delete {note} to use them anyway"
        )


def _stored_twice(saved: Mapping[str, Tensor]) -> Iterator[str]:
    """The second names under which peft stores embeddings that are trained whole."""
    for name, weight in saved.items():
        usual = name.replace(".modules_to_save.", ".")
        if usual != name and usual in saved and torch.equal(saved[usual], weight):
            yield name


def _wrapped(model: Any, adapter: str, copies: Collection[str]) -> Any:
    """Loads the adapter onto the model. Raises where peft would warn and go on without a weight."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(missing|unexpected) adapter keys")
        wrapped = peft().PeftModel.from_pretrained(model, adapter)
        found = wrapped.load_adapter(adapter, "default")  # Only this call reports what it skipped.
    # peft has put the adapter's name into some of the names.
    skipped = {
        name.removeprefix(PEFT_PREFIX).replace(".default", "") for name in found.unexpected_keys
    }
    if unplaced := skipped - set(copies):
        raise RuntimeError(no_place(model, unplaced))
    if missing := [name for name in found.missing_keys if ".lora_" in name]:
        raise RuntimeError(f"it has no weights for {min(missing).removeprefix(PEFT_PREFIX)}")
    return wrapped


def merged(
    model: Any, adapter: str, saved: Mapping[str, Tensor], copies: Collection[str], tokens: int
) -> Any:
    """Merges in the adapter, whose weights are `saved` and whose tokenizer has so many `tokens`.

    `copies` names the weights that repeat others, for another class of model.
    """
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    names = tuple(f"{n}." for n, m in model.named_modules() if m is inputs or m is outputs)
    own = {key: weight for key, weight in saved.items() if key.startswith(names)}
    # Tokens may have been added before it was trained.
    whole = [len(w) for key, w in own.items() if key.endswith(".weight") and ".lora_A" not in key]
    if (size := max(whole) if whole else max(tokens * bool(own), len(inputs.weight))) != len(
        inputs.weight
    ):
        model.resize_token_embeddings(size, mean_resizing=False)
    # Merged into a tied weight, the adapter of one layer would change the other too.
    unties = own and outputs is not None and not any("trainable_tokens" in key for key in own)
    if unties:
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone())
    model = _wrapped(model, adapter, {*copies, *_stored_twice(saved)}).merge_and_unload()
    for config in (model.config, model.config.get_text_config()) if unties else ():
        config.tie_word_embeddings = False
    return model
