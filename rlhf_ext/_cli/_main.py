"""The `rlhf-ext` command: its parser, and how errors reach the user."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence

import torch

from rlhf_ext import __version__
from rlhf_ext._errors import UserError, require

_TRAINER = ("transformers", "accelerate", "pydantic", "tomlkit")
# Each command's summary, and the extra that it needs. Its module has `add_arguments` and `run`.
_COMMANDS = {
    "info": ("show the build, and which kernels each device gets", None),
    "bench": ("time each op beside eager PyTorch and a plain copy, in about a minute", None),
    "train": ("tune a language model with PPO; by default, to write positive sentences", "train"),
    "report": ("write one HTML page about one run or several", "train"),
    "train-reward": ("train a reward model on preferences", "feedback"),
    "label": ("serve the page on which people label a run's queries", "feedback"),
    "sft": ("fine-tune on prompts and completions, or on a book", "feedback"),
    "evaluate": ("compare two models by win rate, score and KL, or by their summaries", "feedback"),
}


def parsed(argv: Sequence[str]) -> argparse.Namespace:
    """Parses a command line. It imports only the command that is named, with its packages."""
    # No abbreviations: a later flag would make one ambiguous, and break the script that used it.
    parser = argparse.ArgumentParser(prog="rlhf-ext", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (summary, extra) in _COMMANDS.items():
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            require(extra, *_TRAINER if extra else ())
            module = importlib.import_module(f"rlhf_ext._cli._{name.replace('-', '_')}")
            module.add_arguments(own)
            own.set_defaults(run=module.run)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. Only a bug gives a traceback."""
    try:
        args = parsed(sys.argv[1:] if argv is None else argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            return args.run(args) or 0
    except (UserError, OSError) as error:
        print(f"rlhf-ext: error: {error}", file=sys.stderr)
        return 1
    except (RuntimeError, MemoryError) as error:
        # On a CPU, torch has no class for it.
        on_cpu = "DefaultCPUAllocator" in str(error) or "bad_alloc" in str(error)
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        advice = (
            "lower --micro-batch-size or --sampling-batch-size, or add --gradient-checkpointing"
        )
        print(f"rlhf-ext: error: out of memory: {advice}\n{error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
