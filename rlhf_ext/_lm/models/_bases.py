"""Finds the files of a model's base, and gives an adapter a base with other stop tokens.

transformers and peft read the generation config of an adapter's base, never the adapter's own. An
adapter that stops at other tokens therefore names a *linked base*: a folder inside its own, with
its generation config and a link to each other file of the real base.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from rlhf_ext._data import read_json, writing

ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
LINKED_BASE = "linked_base"
# Beside an adapter that names a linked base. It holds the real base's name.
REAL_BASE = "base_model.txt"


def local_folder(name: str | None) -> Path | None:
    """The folder that holds the model or adapter `name`: its own, or one in the Hub's cache."""
    from transformers.utils import cached_file

    if not name:
        return None
    for config in (ADAPTER_CONFIG, "config.json"):
        with contextlib.suppress(OSError, ValueError):
            if found := cached_file(name, config, local_files_only=True):
                return Path(found).parent
    return None


def unlinked(name: str) -> str:
    """The name of the real base if `name` is a linked base, or else `name`."""
    note = Path(name).parent / REAL_BASE
    is_linked = Path(name).name == LINKED_BASE and note.is_file()
    return note.read_text("utf-8").strip() if is_linked else name


def base_of(adapter: Path) -> str:
    """The name of the adapter's real base, or "". It is right even if the adapter was moved."""
    named = read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path") or ""
    if Path(named).name == LINKED_BASE and (adapter / REAL_BASE).is_file():
        named = str(adapter / LINKED_BASE)
    return unlinked(named)


def lineage(name: str | None) -> Iterator[tuple[str, Path]]:
    """The name and folder of the model `name`, then of its base, its base's base, and so on."""
    name, seen = unlinked(name or ""), set()
    while (folder := local_folder(name)) and folder.resolve() not in seen:
        yield name, folder
        seen.add(folder.resolve())
        name = base_of(folder) if (folder / ADAPTER_CONFIG).exists() else ""


def renew_linked_base(folder: Path) -> None:
    """Removes the linked base in `folder`, and makes a new one if the adapter there names it."""
    linked = folder / LINKED_BASE
    shutil.rmtree(linked, ignore_errors=True)  # It follows no link.
    if not (folder / REAL_BASE).exists() or not (base := local_folder(base_of(folder))):
        return
    with writing(linked):
        linked.mkdir()
        shutil.copyfile(folder / GENERATION_CONFIG, linked / GENERATION_CONFIG)
        for file in base.absolute().glob("[!.]*"):
            if file.is_file() and file.name != GENERATION_CONFIG:
                try:
                    (linked / file.name).symlink_to(file)
                except OSError:  # Some file systems have no links.
                    shutil.copyfile(file, linked / file.name)
