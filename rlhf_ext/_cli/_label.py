"""`rlhf-ext label`: serves the labelling page, or exports a run's labels."""

import argparse
import os
from pathlib import Path

from rlhf_ext._errors import require
from rlhf_ext.feedback import _labels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="the folder of a run with --labeler people")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="the port, or 0 for any (default: %(default)s)")
    add(
        "--token",
        default=os.environ.get("RLHF_EXT_TOKEN"),
        help="a secret that labelers must have (default: RLHF_EXT_TOKEN; if that is unset, a "
        "random one that is kept in the folder)",
    )
    help = "what to judge by, from now on. It is kept with the labels (default: the run's)"
    add("--instructions", metavar="TEXT", help=help)
    help = "write the labels to a .jsonl or .json file, and serve no page"
    add("--export", type=Path, metavar="FILE", help=help)


def run(args: argparse.Namespace) -> None:
    if args.export:
        print(f"Wrote {_labels.export(args.folder, args.export)} labels to {args.export}")
        return
    require("feedback", "flask", "waitress")
    from rlhf_ext.feedback._page import serve

    serve(args.folder, args.host, args.port, args.token, args.instructions)
