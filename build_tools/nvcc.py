"""Finding the CUDA compiler, and choosing the architectures it builds for."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

# A binary also runs on later minor versions (8.0 on 8.6 and 8.9). The PTX serves all other cards
# from Hopper on. Those that the installed nvcc does not know are left out.
DEFAULT_ARCHITECTURES = ("7.0", "7.5", "8.0", "9.0+PTX", "10.0", "12.0")
_NAMED = {
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
}
_OLDEST_RELEASE = (12, 0)
_OLDEST_CARD = 70


class NoCudaError(Exception):
    """CUDA is not built; the message says why."""


@dataclass(frozen=True)
class Nvcc:
    """A CUDA compiler, and what to build with it."""

    path: str
    release: str
    architectures: tuple[str, ...]
    library_dirs: tuple[str, ...]

    def gencode(self) -> list[str]:
        flags = []
        for architecture in self.architectures:
            number = architecture.removesuffix("+PTX").replace(".", "")
            flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
            if architecture.endswith("+PTX"):
                flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
        return flags


def find_nvcc() -> Nvcc:
    """The nvcc of CUDA_HOME if that is set, or else the one on PATH or in the usual place."""
    if os.environ.get("RLHF_EXT_CUDA") == "0":
        raise NoCudaError("RLHF_EXT_CUDA=0 was set")
    if home := os.environ.get("CUDA_HOME"):
        path = shutil.which("nvcc", path=str(Path(home, "bin")))
    else:
        path = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if path is None:
        raise NoCudaError("nvcc was not found" + (" under CUDA_HOME" if home else ""))

    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    native = arch_list.strip().lower() == "native"
    if native and not (arch_list := _local_cards()):
        raise NoCudaError("TORCH_CUDA_ARCH_LIST was native, and nvidia-smi showed no GPU")

    match = re.search(r"release (\d+)\.(\d+)", _ask(path, "--version"))
    if match is None or (int(match[1]), int(match[2])) < _OLDEST_RELEASE:
        raise NoCudaError("nvcc was older than {}.{}".format(*_OLDEST_RELEASE))
    known = {int(number) for number in re.findall(r"sm_(\d+)", _ask(path, "--list-gpu-code"))}
    # nvcc may be a wrapper script, so ask where it would link from.
    plan = _ask(path, "--dryrun", "none.o")
    library_dirs = [d for d in re.findall(r'"-L([^"]+)"', plan) if not d.endswith("stubs")]
    if native and any(_number(card) not in known for card in arch_list.split()):
        arch_list = ""  # The default's PTX serves a card that is newer than this nvcc.
    architectures = choose_architectures(arch_list, known)
    return Nvcc(path, f"{match[1]}.{match[2]}", architectures, tuple(dict.fromkeys(library_dirs)))


def _local_cards() -> str:
    """The compute capabilities of this machine's GPUs that the kernels support, as in "8.6 9.0"."""
    try:
        listed = _ask("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    except (OSError, subprocess.CalledProcessError):
        return ""
    return " ".join(card for card in listed.split() if (_number(card) or 0) >= _OLDEST_CARD)


def choose_architectures(arch_list: str, known: set[int]) -> tuple[str, ...]:
    """Reads TORCH_CUDA_ARCH_LIST; `known` holds the architectures nvcc has, as in 90 for 9.0."""
    usable = {number for number in known if number >= _OLDEST_CARD}
    names = arch_list.replace(";", " ").split()
    wanted = [entry for name in names for entry in _NAMED.get(name.lower(), name).split()]
    if not wanted:
        return tuple(entry for entry in DEFAULT_ARCHITECTURES if _number(entry) in usable)
    # A list meant for torch itself may start with cards too old for these kernels.
    wanted = [e for e in wanted if (_number(e) or _OLDEST_CARD) >= _OLDEST_CARD] or wanted
    for entry in wanted:
        if _number(entry) not in usable:
            choices = ", ".join(str(number / 10) for number in sorted(usable))
            raise ValueError(
                f"TORCH_CUDA_ARCH_LIST holds {entry!r}, but with this nvcc rlhf_ext builds for "
                f"{choices}, each with or without +PTX"
            )
    return tuple(dict.fromkeys(wanted))


def _number(architecture: str) -> int | None:
    match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", architecture)
    return int(match[1] + match[2]) if match else None


def _ask(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout + result.stderr
