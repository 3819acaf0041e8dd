"""Runs the command, and then prints how many threads gloo has before and after its exit hooks."""

import atexit
import sys
from pathlib import Path

from rlhf_ext._cli import main


def count(when):
    names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
    print(f"{when}: {sum('gloo_runloop' in name for name in names)} gloo threads\n", end="")


if __name__ == "__main__":
    atexit.register(count, "at exit")  # The first registered runs last.
    status = main(sys.argv[1:])
    count("on return")
    sys.exit(status)
