"""Turns Ctrl-C, SIGTERM and a closed terminal into a request to stop at the next safe moment."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator

from rlhf_ext._runs._ranks import Ranks

Stop = Callable[[], int]
_NOTICE = b"\nSaving and stopping. A second Ctrl-C may lose the steps since the last checkpoint.\n"


@contextlib.contextmanager
def stop_requests(ranks: Ranks) -> Iterator[Stop]:
    """Catches stop signals inside the block, and yields a function that polls for them.

    All ranks call that function. It returns the signal that any of them has received, or 0.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if ranks.is_main:
            # Not print: the signal may have interrupted one.
            with contextlib.suppress(OSError):
                os.write(2, _NOTICE)

    heeded = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup sets it to be ignored.
        heeded.append(signal.SIGHUP)
    earlier = {number: signal.signal(number, note) for number in heeded}
    try:
        yield lambda: max(ranks.gather(max(received, default=0)))
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
