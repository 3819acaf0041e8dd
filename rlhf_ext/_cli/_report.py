"""`rlhf-ext report`: writes an HTML page about runs."""

import argparse
from pathlib import Path

from rlhf_ext._errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="DIR", help="the folder of a run of `train`")
    help = "the page to write (default: report.html in the first DIR)"
    add("--out", type=Path, metavar="FILE", help=help)


def run(args: argparse.Namespace) -> None:
    require("train", "matplotlib")
    from rlhf_ext._report import write_report

    print(f"Wrote {write_report(args.runs, args.out)}")
