"""`rlhf-ext info`: shows the build, and which kernels each device gets."""

import argparse
import platform

import torch

from rlhf_ext import __version__, _backend
from rlhf_ext import _cpu as cpu


def add_arguments(_: argparse.ArgumentParser) -> None:
    """It has none."""


def run(_: argparse.Namespace) -> None:
    build = _backend.cuda_build
    cuda = (
        f"not built: {build['not_built']}"
        if "not_built" in build
        else f"{build['architectures']} (nvcc {build['nvcc']})"
    )
    lines = {
        "rlhf_ext": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'none'})",
        "built with": f"torch {cpu.torch_version} (stable ABI), compiler {cpu.compiler}",
        "instruction set": f"{cpu.instruction_set()} (of {', '.join(cpu.instruction_sets())})",
        "CPU threads": str(torch.get_num_threads()),
        "CUDA architectures": cuda,
        "device cpu": f"compiled {cpu.instruction_set()} kernels",
    }
    for index in range(torch.cuda.device_count()):
        card = "{} ({}.{})".format(
            torch.cuda.get_device_name(index), *torch.cuda.get_device_capability(index)
        )
        lines[f"device cuda:{index}"] = f"{card}: {_route(torch.device('cuda', index))}"
    if torch.cuda.device_count() == 0:
        lines["device cuda"] = "none found" + (f"; {_backend.no_cuda}" if _backend.no_cuda else "")
    for kind in ("mps", "xpu"):
        if getattr(torch, kind).is_available():
            lines[f"device {kind}"] = _route(torch.device(kind))
    for label, text in lines.items():
        print(f"{label:<20}{text}")


def _route(device: torch.device) -> str:
    cause = _backend.obstacle(device)
    return f"plain PyTorch, as {cause}" if cause else "compiled CUDA kernels"
