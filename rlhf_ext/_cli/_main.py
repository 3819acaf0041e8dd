"""The `rlhf-ext` command: its parser, and how errors reach the user."""

import argparse
import sys
import warnings
from collections.abc import Sequence

import torch

from rlhf_ext import __version__
from rlhf_ext._cli import _bench, _evaluate, _info, _label, _report, _sft, _train, _train_reward
from rlhf_ext._errors import UserError


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: a later flag would make one ambiguous, and break the script that used it.
    parser = argparse.ArgumentParser(prog="rlhf-ext", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (_info, _bench, _train, _report, _train_reward, _label, _sft, _evaluate):
        module.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. Only a bug gives a traceback."""
    args = _parser().parse_args(argv)
    try:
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
