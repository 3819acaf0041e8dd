"""Turns Ctrl-C, SIGTERM and a closed terminal into a request to stop at the next safe moment."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from rlhf_ext._runs._ranks import Ranks

Stop = Callable[[], int]
_NOTICE = b"\nSaving and stopping. A second Ctrl-C may lose the steps since the last checkpoint.\n"
# The user's function gets one to two of these to return. A launcher may kill after 5 seconds.
_PATIENCE_SECONDS = 0.5
_state = threading.local()


class StoppedError(Exception):
    """A signal has ended a call of the user's function, which did not return in time."""

    def __init__(self, number: int) -> None:
        super().__init__(f"it got {signal.Signals(number).name}")
        self.signal = number


class _Interrupt(BaseException):
    """Raised inside the user's function, whose `except Exception` must not catch it."""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Lets a stop signal end the block with a `StoppedError`, as what runs in it may hang."""
    earlier = getattr(_state, "interruptible", False)
    try:
        try:
            _state.interruptible = True
            yield
        finally:
            _state.interruptible = earlier
    except _Interrupt as interrupt:
        raise StoppedError(*interrupt.args) from None


@contextlib.contextmanager
def stop_requests(ranks: Ranks) -> Iterator[Stop]:
    """Catches stop signals inside the block, and yields a function that polls for them.

    All ranks call that function. It returns the signal that any of them has received, or 0.
    """
    received: list[int] = []
    process, thread, done = os.getpid(), threading.get_ident(), threading.Event()
    state = vars(_state)  # This thread's.

    def note(number: int, _: object) -> None:
        if os.getpid() != process:  # A worker that a reward has forked, and now wants to end.
            os._exit(128 + number)
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if number == signal.SIGTERM and received:
            if state.get("interruptible"):
                raise _Interrupt(received[0])
            return
        received.append(number)
        if ranks.is_main:
            # Not print: the signal may have interrupted one.
            with contextlib.suppress(OSError):
                os.write(2, _NOTICE)

    def insist() -> None:
        """Signals again and again, as the function's clean-up may hang too."""
        overdue = False
        while not done.wait(_PATIENCE_SECONDS):
            if overdue and state.get("interruptible"):
                signal.pthread_kill(thread, signal.SIGTERM)
            overdue = bool(received)

    heeded = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup sets it to be ignored.
        heeded.append(signal.SIGHUP)
    earlier = {number: signal.signal(number, note) for number in heeded}
    (watcher := threading.Thread(target=insist, daemon=True)).start()
    try:
        yield lambda: max(ranks.gather(max(received, default=0)))
    finally:
        done.set()
        watcher.join()
        for number, handler in earlier.items():
            signal.signal(number, handler)
