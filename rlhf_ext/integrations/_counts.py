"""Counts the calls that the adapters serve or leave, and tells the user of those they leave."""

import collections
import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

import torch

# By function, then by the reason for leaving the call. A served call has None.
_counts: dict[str, collections.Counter[str | None]] = collections.defaultdict(collections.Counter)
_probing = contextvars.ContextVar("probing", default=False)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Keeps the block's calls out of the counts and the messages."""
    token = _probing.set(True)
    try:
        yield
    finally:
        _probing.reset(token)


def say(text: str) -> None:
    print(f"rlhf_ext: {text}", file=sys.stderr)


def count(name: str, reason: str | None = None) -> None:
    """Counts a call of the function `name`: served, or left to the host for `reason`."""
    # A changing count would make torch.compile trace the caller again at each call.
    if torch.compiler.is_compiling() or _probing.get():
        return
    if reason and not _counts[name][reason]:
        say(f"{name} runs the trainer's own code: {reason}. This is said once.")
    _counts[name][reason] += 1


def call_counts() -> dict[str, dict[str, Any]]:
    """How many calls the adapters have served in this process, and how many they left, and why.

    Returns:
        For each function that was called, `{"served": count, "left": {reason: count}}`.
    """
    return {
        name: {"served": counts[None], "left": {why: n for why, n in counts.items() if why}}
        for name, counts in _counts.items()
    }
