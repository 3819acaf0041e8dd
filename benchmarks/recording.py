"""Which device the benchmarks use, and how their results name the machine and the code."""

import os
import subprocess
from pathlib import Path
from typing import Any

import torch

from rlhf_ext._bench import results

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
MB = 1e6


def machine() -> dict[str, Any]:
    """Describes the hardware, the software versions and the commit, to store with results."""
    try:
        commit = subprocess.check_output(
            ["git", "describe", "--always"],
            cwd=Path(__file__).parent,
            text=True,
            stderr=subprocess.DEVNULL,
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        commit = os.environ.get("COMMIT")  # For a copy of the tree without its history.
    return {**results.machine(DEVICE), "commit": commit}


if __name__ == "__main__":
    facts = machine()
    versions = ", ".join(f"{name} {number}" for name, number in facts["versions"].items())
    print(f"{facts.get('gpu')}, commit {facts['commit']}: {versions}")
