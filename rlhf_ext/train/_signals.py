"""Turns Ctrl-C and SIGTERM into a request to stop at the next safe moment."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator

from rlhf_ext.train._ranks import Ranks


@contextlib.contextmanager
def stop_requests(ranks: Ranks) -> Iterator[Callable[[], int]]:
    """Gives a function that tells all ranks the signal that any has had, or 0."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if ranks.is_main:
            with contextlib.suppress(OSError):  # Not print: the signal may have interrupted one.
                os.write(2, b"\nSaving and stopping after this step. Ctrl-C again drops it.\n")

    earlier = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda: max(ranks.gather(max(received, default=0)))
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
