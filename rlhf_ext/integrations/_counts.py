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
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    """Gives a context variable that value inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def uncounted() -> contextlib.AbstractContextManager[None]:
    """Keeps the block's calls out of the counts and the messages."""
    return setting(_probing, True)


def say(text: str) -> None:
    print(f"rlhf_ext: {text}", file=sys.stderr)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note_left(name: str, reason: str) -> None:
    """Lists the function `name` as left to the host, where its calls cannot be counted.

    torch.compile runs this once, while it traces, and keeps it out of the graph.
    """
    _counts[name].setdefault(reason, 0)


def count(name: str, reason: str | None = None) -> None:
    """Counts a call of the function `name`: served, or left to the host for `reason`."""
    # A changing count would make torch.compile trace the caller again at each call.
    if torch.compiler.is_compiling():
        if reason:
            note_left(name, reason)
        return
    if _probing.get():
        return
    if reason and not _counts[name][reason]:
        say(f"{name} runs the trainer's own code: {reason}. This is said once.")
    _counts[name][reason] += 1


def call_counts() -> dict[str, dict[str, Any]]:
    """How many calls the adapters have served in this process, and what they left, and why.

    Returns:
        `{"served": count, "left": {reason: count}}` for each function that was called, or that is
        left to the trainer altogether. A reason has a count of 0 if its calls cannot be counted:
        the function failed its probe or is not in this release, and so was never swapped in, or it
        ran under torch.compile.
    """
    return {
        name: {"served": counts[None], "left": {why: n for why, n in counts.items() if why}}
        for name, counts in _counts.items()
    }
