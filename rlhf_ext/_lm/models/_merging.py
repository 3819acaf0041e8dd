"""Merges a saved adapter into its base model, and ties it to the weights that it was trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rlhf_ext._lm.models._adapters import peft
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
    if found := _fingerprint_of(peft().PeftConfig.from_pretrained(adapter).base_model_name_or_path):
        (adapter / BASE_FINGERPRINT).write_text(found + "\n", "utf-8")


def check_base(adapter: str, base: str) -> None:
    note = Path(adapter, BASE_FINGERPRINT)
    if note.exists() and _fingerprint_of(base) not in (None, note.read_text("utf-8").strip()):
        raise ValueError(
            f"the weights in {base} are not those that the adapter was trained on: restore them, "
            f"or delete {note} to use them anyway"
        )


def merged(model: Any, adapter: str, saved: Mapping[str, Tensor], tokens: int) -> Any:
    """Merges in the adapter, whose weights are `saved` and whose tokenizer has so many `tokens`."""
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
    model = peft().PeftModel.from_pretrained(model, adapter).merge_and_unload()
    for config in (model.config, model.config.get_text_config()) if unties else ():
        config.tie_word_embeddings = False
    return model
