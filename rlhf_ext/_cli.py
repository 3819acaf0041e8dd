"""The `rlhf-ext` command."""

import argparse
import importlib.util
import platform
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from rlhf_ext import __version__, _backend
from rlhf_ext import _cpu as cpu
from rlhf_ext._bench import command as bench_command


def _info(_: argparse.Namespace) -> None:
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


def _train(args: argparse.Namespace) -> None:
    for module in ("transformers", "tqdm"):
        if importlib.util.find_spec(module) is None:
            raise ValueError(
                f"training needs {module}: in the checkout, run pip install '.[train]'"
            )
    from rlhf_ext.train._command import run

    run(args.out, args.model, args.prompts, args.steps, args.seed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlhf-ext", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    info = commands.add_parser("info", help="show the build, and which kernels each device gets")
    info.set_defaults(run=_info)

    # No abbreviations: a later flag would make one ambiguous, and break the script that used it.
    summary = "time each op against eager PyTorch and the memory floor, in about a minute"
    bench = commands.add_parser("bench", help=summary, description=summary, allow_abbrev=False)
    bench.set_defaults(run=bench_command.run)
    bench_command.add_arguments(bench)

    summary = "teach a language model to write positive sentences, with PPO"
    train = commands.add_parser("train", help=summary, description=summary, allow_abbrev=False)
    train.set_defaults(run=_train)
    train.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="gets metrics.jsonl and model/"
    )
    train.add_argument(
        "--model",
        metavar="M",
        help="a causal LM's name or folder (default: distilgpt2 on CPU, gpt2 on a GPU)",
    )
    train.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="UTF-8 text, one prompt a line (default: 300 short openings)",
    )
    train.add_argument("--steps", type=int, metavar="N", help="PPO steps (default: 16)")
    train.add_argument("--seed", type=int, default=0, metavar="S", help="(default: 0)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            args.run(args)
    except (ValueError, OSError, ArithmeticError) as error:
        print(f"rlhf-ext: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
