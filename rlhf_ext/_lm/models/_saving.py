"""Saving models in the format of transformers."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rlhf_ext._data import writing
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.models._adapters import has_adapter
from rlhf_ext._lm.models._loading import ADAPTER_CONFIG, load_causal_lm, quietly
from rlhf_ext._lm.models._merging import note_base
from rlhf_ext._lm.models._model_folder import check_replaceable, folders_under, replacing_model
from rlhf_ext._runs import Ranks, check_room, collected


@contextlib.contextmanager
def savable(model: Any) -> Iterator[Any]:
    """Hides a generation config that transformers loads but will not save. Gives it, or None.

    One with a temperature and no `do_sample` is such a config.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    hidden = None
    try:
        if config := getattr(model, "generation_config", None):
            config.validate(strict=True)
    except ValueError:
        hidden, model.generation_config = config, type(config)()
    try:
        yield hidden
    finally:
        if hidden:
            model.generation_config = hidden


def write_model(model: Any, tokenizer: Any, folder: Path, **options: Any) -> None:
    """Writes a model, or only its adapter if it has one, and its tokenizer."""
    try:
        with savable(model) as generation_config:
            model.save_pretrained(folder, **options)
    except ValueError as error:
        raise UserValueError(f"could not save the model: {error}") from error
    if generation_config:
        generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
    if (folder / ADAPTER_CONFIG).exists():
        note_base(folder)


def export(model: Any, tokenizer: Any, path: Path, ranks: Ranks) -> None:
    """Saves the model in the folder `path`, in place of any earlier one. All ranks call it."""
    weights = collected(model.state_dict(keep_vars=True), ranks)

    def write() -> None:
        detached = {name: weight.detach() for name, weight in weights.items()}
        with replacing_model(path) as new:
            if has_adapter(model) and (Path(model.name_or_path) / ADAPTER_CONFIG).exists():
                # Other programs cannot load an adapter on an adapter, so both are merged.
                with tempfile.TemporaryDirectory(dir=new.parent) as folder:
                    write_model(model, tokenizer, Path(folder), state_dict=detached)
                    write_model(*load_causal_lm(folder, torch.device("cpu")), new)
            else:
                write_model(model, tokenizer, new, state_dict=detached)

    ranks.on_main(write)


def check_can_export(model: Any, folder: Path) -> None:
    """Raises if saving the model in `folder` would destroy anything but an earlier model."""
    adapters = model.peft_config.values() if has_adapter(model) else ()
    names = [name for one in adapters for name in (one.base_model_name_or_path, model.name_or_path)]
    bases = (base for name in names for base in folders_under(name))
    check_replaceable(folder, (base for base in bases if not (base / ADAPTER_CONFIG).exists()))


def check_can_save(model: Any, tokenizer: Any, out: Path, copies: int) -> None:
    """Tries at a run's start what its end will need: saving all but the weights, and room.

    `copies` is the most copies of the trained weights that the folder `out` will hold at once.
    """
    trial = out / ".trial"  # Always the same, so that the next start clears what a kill left.
    try:
        with quietly(), writing(out):
            write_model(model, tokenizer, trial, state_dict={})
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    size = sum(4 * weight.numel() for weight in model.parameters() if weight.requires_grad)
    there = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    check_room(out, copies * size - there)
