"""Training state as one safetensors file: tensors, and JSON in its header. Nothing is pickled.

`weight/NAME` is a trained weight. `exp_avg/NAME`, `exp_avg_sq/NAME` and `step/NAME` are Adam's.
`state/NAME` is any other tensor. All are whole, however the run was sharded.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._data import check_version, replacing
from rlhf_ext._errors import UserValueError
from rlhf_ext._runs._adam import MOMENTS, Adam
from rlhf_ext._runs._sharding import collected, laid_out_as

_FORMAT_VERSION = 2
_HEADER_KEY = "rlhf_ext"
_SAMPLED = 1024


def fingerprint(weights: Iterable[Tensor]) -> str:
    """Hashes a sample of each weight's entries. The weights' order does not matter."""
    digests = []
    for weight in weights:
        entries = weight.detach().flatten()[:: max(weight.numel() // _SAMPLED, 1)]
        digests.append(hashlib.sha256(entries.float().cpu().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _checksum(
    state: Mapping[str, Any], names: Iterable[str], tensor_of: Callable[[str], Tensor]
) -> int:
    total = zlib.crc32(json.dumps(state, sort_keys=True).encode())
    for name in sorted(names):
        data = tensor_of(name).cpu().reshape(-1).view(torch.uint8).numpy()
        total = zlib.crc32(data.data, zlib.crc32(name.encode(), total))
    return total


def save_checkpoint(
    path: Path, adam: Adam, others: Mapping[str, Tensor] = {}, **state: Any
) -> None:
    """Writes the trained weights, Adam's state, `others` and `state`. All ranks call it."""
    from safetensors.torch import save_file

    own = {f"state/{name}": tensor for name, tensor in others.items()}
    for name, weight in adam.weights.items():
        own[f"weight/{name}"] = weight
        own |= {f"{key}/{name}": held for key, held in adam.moments(name).items()}
    held = collected(own, adam.ranks)

    def write() -> None:
        tensors = {name: tensor.detach().contiguous() for name, tensor in held.items()}
        facts = {"format": _FORMAT_VERSION, "adam_steps": adam.steps, **state}
        header = json.dumps(facts | {"checksum": _checksum(facts, tensors, tensors.__getitem__)})
        with replacing(path) as new:
            save_file(tensors, new, {_HEADER_KEY: header})

    adam.ranks.on_main(write)


def _open(path: Path) -> tuple[Any, dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    try:
        file = safe_open(path, "pt")
    except SafetensorError as error:
        raise UserValueError(f"{path} is not a whole checkpoint: {error}") from error
    if _HEADER_KEY not in (file.metadata() or {}):
        raise UserValueError(f"{path} is not a checkpoint of rlhf_ext")
    try:
        state = json.loads(file.metadata()[_HEADER_KEY])
    except ValueError as error:
        raise UserValueError(f"{path} is damaged: its header is not JSON") from error
    check_version(path, state.get("format"), _FORMAT_VERSION)
    return file, state


def checkpoint_step(path: Path) -> int:
    if not isinstance(step := _open(path)[1].get("step"), int):
        raise UserValueError(f"{path} is damaged: its header has no step")
    return step


@torch.no_grad()
def load_checkpoint(
    path: Path,
    adam: Adam,
    starting_model: Collection[str],
    check: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Restores the weights and Adam's state from `path`. Returns the rest, with its `others`.

    Nothing changes unless the run began with one of the fingerprints `starting_model`, trains the
    same weights, and has a state that `check` accepts.
    """
    with adam.ranks.together():
        file, state = _open(path)
        expected = state.pop("checksum", None)  # Older files have none.
        if expected is not None and expected != _checksum(state, file.keys(), file.get_tensor):
            raise UserValueError(f"{path} is damaged: its checksum does not match")
        if state["starting_model"] not in starting_model:
            raise UserValueError(
                f"{path} is of a run that started from other weights: the trainer must be built on "
                "the starting model"
            )
        if check:
            check(state)
        stored = set(file.keys())
        names = {key.removeprefix("weight/") for key in stored if key.startswith("weight/")}
        if differing := names ^ set(adam.weights):
            raise UserValueError(
                f"{path} trains other weights than this model does: {min(differing)}"
            )
        for name, weight in adam.weights.items():
            if (shape := file.get_slice(f"weight/{name}").get_shape()) != list(weight.shape):
                raise UserValueError(
                    f"{path} has {name} in the shape {shape}, not {[*weight.shape]}"
                )

    others = (key for key in stored if key.startswith("state/"))
    state["others"] = {key.removeprefix("state/"): file.get_tensor(key) for key in others}
    for name, weight in adam.weights.items():
        weight.copy_(laid_out_as(weight, file.get_tensor(f"weight/{name}")))
        held = (key for key in MOMENTS if f"{key}/{name}" in stored)
        adam.set_moments(name, {key: file.get_tensor(f"{key}/{name}") for key in held})
    adam.steps = state["adam_steps"]
    adam.reset()
    return state
