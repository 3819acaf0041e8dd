"""Writes a model into a folder that may hold an earlier model, and the user's own files."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from rlhf_ext._data import replacing, staging
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.models._bases import ADAPTER_CONFIG, GENERATION_CONFIG, LINKED_BASE, REAL_BASE
from rlhf_ext._lm.models._merging import BASE_FINGERPRINT
from rlhf_ext._lm.models._multimodal import PROCESSOR_FILES

# Each config file, with a key that every model's has.
_CONFIGS = {"config.json": "model_type", ADAPTER_CONFIG: "peft_type"}
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
# What transformers would load with the new model, if the earlier one's were left.
_OTHERS = (
    *_CONFIGS,
    BASE_FINGERPRINT,
    REAL_BASE,
    GENERATION_CONFIG,
    *PROCESSOR_FILES,
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)


def check_replaceable(folder: Path, bases: Iterator[Path]) -> None:
    """Raises unless `folder` is new, empty or a saved model, and none of the adapter's `bases`."""
    if any(folder.exists() and folder.samefile(base) for base in bases):
        raise UserValueError(f"{folder} holds the adapter's base model: choose another folder")
    if (linked := folder / LINKED_BASE).exists() and not (folder / REAL_BASE).exists():
        raise UserValueError(f"{linked} is not a model's, and would be lost: choose another folder")
    configs = [folder / name for name in _CONFIGS if (folder / name).is_file()]
    for path in configs:
        with contextlib.suppress(ValueError, TypeError):
            if _CONFIGS[path.name] in json.loads(path.read_bytes()):
                continue
        raise UserValueError(f"{path} is not a model's, and would be lost: choose another folder")
    names = [path.name for path in folder.glob("[!.]*")]
    if folder.is_file() or (names and not configs and not any(map(_WEIGHTS.fullmatch, names))):
        raise UserValueError(f"{folder} must be new, empty or a saved model")


@contextlib.contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder to write a model to, and then moves its files into `folder`.

    Of what is there, only an earlier model's own files go. A crash leaves no mixture that loads.
    """
    if not folder.exists():
        with replacing(folder) as new:
            yield new
        return

    def move(new: Path) -> None:
        if (folder / "README.md").exists():  # peft writes a blank model card.
            (new / "README.md").unlink(missing_ok=True)
        for config in _CONFIGS:
            (folder / config).unlink(missing_ok=True)
        written = [path.relative_to(new) for path in new.rglob("*") if path.is_file()]
        earlier = {Path(path.name) for path in folder.iterdir() if _is_a_models(path)}
        for name in written:
            if name.name not in _CONFIGS:
                (folder / name).parent.mkdir(exist_ok=True)
                (new / name).replace(folder / name)
        for name in earlier - set(written):
            (folder / name).unlink()
        for last in list(new.glob("*config.json")):
            last.replace(folder / last.name)

    with staging(folder, folder / ".partial", move) as new:
        yield new


def _is_a_models(path: Path) -> bool:
    return not path.is_dir() and bool(path.name in _OTHERS or _WEIGHTS.fullmatch(path.name))
