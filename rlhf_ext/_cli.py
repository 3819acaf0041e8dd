"""The `rlhf-ext` command."""

import argparse
import importlib.util
import os
import platform
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from rlhf_ext import __version__, _backend
from rlhf_ext import _cpu as cpu
from rlhf_ext._bench import command as bench_command
from rlhf_ext.feedback._evaluate import EvaluationRun, with_run
from rlhf_ext.feedback._export import export
from rlhf_ext.feedback._online import run_of
from rlhf_ext.feedback._settings import Evaluation, RewardTraining, Supervised, Tuning
from rlhf_ext.feedback._sft import SupervisedRun
from rlhf_ext.feedback._train_reward import RewardRun
from rlhf_ext.train import _options
from rlhf_ext.train._job import settings_of
from rlhf_ext.train._settings import Command

_S = TypeVar("_S", bound=Command)
_Run = Callable[[argparse.Namespace], int | None]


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


def _require(extra: str, *modules: str) -> None:
    for module in ("transformers", "accelerate", "tomlkit", *modules):
        if importlib.util.find_spec(module) is None:
            raise ValueError(f"this needs {module}: in the checkout, run pip install '.[{extra}]'")


def _settings(kind: type[_S], args: argparse.Namespace) -> _S:
    return settings_of(kind, _options.given(kind, args))


def _train(args: argparse.Namespace) -> int:
    _require("train")
    return run_of(_settings(Tuning, args))()


def _train_reward(args: argparse.Namespace) -> int:
    _require("feedback")
    return RewardRun(_settings(RewardTraining, args))()


def _label(args: argparse.Namespace) -> None:
    if args.export:
        print(f"Wrote {export(args.folder, args.export)} labels to {args.export}")
        return
    _require("feedback", "flask", "waitress")
    from rlhf_ext.feedback._page import serve

    serve(args.folder, args.host, args.port, args.token)


def _sft(args: argparse.Namespace) -> int:
    _require("feedback")
    return SupervisedRun(_settings(Supervised, args))()


def _evaluate(args: argparse.Namespace) -> int:
    _require("feedback")
    return EvaluationRun(settings_of(Evaluation, with_run(_options.given(Evaluation, args))))()


def _report(args: argparse.Namespace) -> None:
    _require("train", "matplotlib")
    from rlhf_ext.train._report import write_report

    print(f"Wrote {write_report(args.runs, args.out)}")


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: a later flag would make one ambiguous, and break the script that used it.
    parser = argparse.ArgumentParser(prog="rlhf-ext", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: _Run, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    command("info", _info, "show the build, and which kernels each device gets")
    summary = "time each op against eager PyTorch and the memory floor, in about a minute"
    bench_command.add_arguments(command("bench", bench_command.run, summary))

    summary = "tune a language model with PPO; by default, to write positive sentences"
    _options.add_flags(command("train", _train, summary), Tuning)

    report = command("report", _report, "write one HTML page about one run or several")
    report.add_argument("runs", type=Path, nargs="+", metavar="DIR")
    report.add_argument(
        "--out", type=Path, metavar="FILE", help="(default: report.html in the first DIR)"
    )

    summary = "train a reward model on preferences"
    _options.add_flags(command("train-reward", _train_reward, summary), RewardTraining)

    label = command("label", _label, "serve the page on which people label a run's queries")
    label.add_argument("folder", type=Path, metavar="DIR")
    label.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    label.add_argument("--port", type=int, default=8000, help="0 picks one (default: %(default)s)")
    label.add_argument(
        "--token",
        default=os.environ.get("RLHF_EXT_TOKEN"),
        help="labelers must have it (default: RLHF_EXT_TOKEN; off loopback, else a random one)",
    )
    label.add_argument("--export", type=Path, metavar="FILE", help="write the labels as JSONL")

    summary = "fine-tune on prompts and completions, or on a book"
    _options.add_flags(command("sft", _sft, summary), Supervised)
    summary = "compare two models by win rate, score and KL, or by their summaries"
    _options.add_flags(command("evaluate", _evaluate, summary), Evaluation)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            return args.run(args) or 0
    except (ValueError, OSError, ArithmeticError) as error:
        print(f"rlhf-ext: error: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError as error:
        advice = (
            "lower --micro-batch-size or --sampling-batch-size, or add --gradient-checkpointing"
        )
        print(f"rlhf-ext: error: out of memory: {advice}\n{error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
