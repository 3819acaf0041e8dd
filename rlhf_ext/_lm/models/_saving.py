"""Saving models in the format of transformers."""

import contextlib
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._data import writing
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.models._adapters import has_adapter
from rlhf_ext._lm.models._bases import (
    ADAPTER_CONFIG,
    LINKED_BASE,
    REAL_BASE,
    lineage,
    local_folder,
    renew_linked_base,
)
from rlhf_ext._lm.models._loading import load_causal_lm, quietly
from rlhf_ext._lm.models._merging import note_base
from rlhf_ext._lm.models._model_folder import check_replaceable, replacing_model
from rlhf_ext._lm.models._multimodal import TextPart, copy_processor, may_have_lost_base
from rlhf_ext._lm.models._stops import name_base_that_stops, write_generation_config
from rlhf_ext._runs import Ranks, check_room, collected


@contextlib.contextmanager
def savable(model: Any) -> Iterator[None]:
    """Hides a generation config that transformers loads but will not save.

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
        yield
    finally:
        if hidden:
            model.generation_config = hidden


def write_model(
    model: Any,
    tokenizer: Any,
    folder: Path,
    state_dict: Mapping[str, Tensor] | None = None,
    chat: bool = True,
) -> None:
    """Writes a model, or only its adapter if it has one, so that it loads as its base did.

    Args:
        state_dict: the weights to write in place of the model's own.
        chat: the model was trained in the tokenizer's chat template, if there is one.
    """
    part = TextPart.of(model.name_or_path)
    if part and not part.matches(model):
        part = None
    try:
        if part and not has_adapter(model):
            with quietly():
                part.save_whole(
                    model, model.state_dict() if state_dict is None else state_dict, folder
                )
        else:
            with savable(model):
                model.save_pretrained(folder, state_dict=state_dict)
    except ValueError as error:
        raise UserValueError(f"could not save the model: {error}") from error
    if model.can_generate():
        write_generation_config(model, tokenizer, folder, chat)
    tokenizer.save_pretrained(folder)
    copy_processor(model.name_or_path, folder)
    if (folder / ADAPTER_CONFIG).exists():
        note_base(folder)
        if part:
            part.extend_adapter(folder)


def _is_adapter(name: str) -> bool:
    folder = local_folder(name)
    return folder is not None and (folder / ADAPTER_CONFIG).exists()


def _warn_of_limits(model: Any, path: Path) -> None:
    """Tells the user if the folder that was saved lacks a part of its base, or cannot be moved."""
    if may_have_lost_base(model):
        warnings.warn(
            f"The files of {model.name_or_path} are gone, so {path} has only what was loaded for "
            "training. If that was a vision model, its processor is missing, and its vision "
            "weights may be too. Restore the files, and then save again or resume the run.",
            stacklevel=1,
        )
    if (path / REAL_BASE).exists():
        warnings.warn(
            f"The adapter in {path} stops at a token that its base does not, so it names its own "
            f"{LINKED_BASE}/ as the base, by an absolute path. After a move or an upload, other "
            f"programs must load the base that {REAL_BASE} names, put the adapter on it with "
            "PeftModel.from_pretrained, and give generate the adapter's generation config.",
            stacklevel=1,
        )


def export(model: Any, tokenizer: Any, path: Path, ranks: Ranks, chat: bool = True) -> None:
    """Saves the model in the folder `path`, in place of any earlier one. All ranks call it.

    `chat` says that it was trained in the tokenizer's chat template, if there is one.
    """
    weights = collected(model.state_dict(keep_vars=True), ranks)

    def write() -> None:
        detached = {name: weight.detach() for name, weight in weights.items()}
        with replacing_model(path) as new:
            if has_adapter(model) and _is_adapter(model.name_or_path):
                # Other programs cannot load an adapter on an adapter, so both are merged.
                with tempfile.TemporaryDirectory(dir=new.parent) as folder:
                    write_model(model, tokenizer, Path(folder), detached, chat)
                    write_model(*load_causal_lm(folder, torch.device("cpu")), new, chat=chat)
            else:
                write_model(model, tokenizer, new, detached, chat)
            if (new / ADAPTER_CONFIG).exists():
                name_base_that_stops(new, path)
        renew_linked_base(path)
        _warn_of_limits(model, path)

    ranks.on_main(write)


def check_can_export(model: Any, folder: Path) -> None:
    """Raises if saving the model in `folder` would destroy anything but an earlier model."""
    adapters = model.peft_config.values() if has_adapter(model) else ()
    names = [name for one in adapters for name in (one.base_model_name_or_path, model.name_or_path)]
    bases = (base for name in names for _, base in lineage(name))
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
    there = sum(file.lstat().st_size for file in out.rglob("*") if file.is_file())
    check_room(out, copies * size - there)
