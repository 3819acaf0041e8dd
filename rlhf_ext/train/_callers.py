"""Where an episode's calls of the user's functions run. Each call gives a future."""

import inspect
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rlhf_ext._runs import on_event_loop, users_code

Work = Callable[[], Any]


class Caller:
    """Runs a plain function at once, in the trainer's thread, and starts an `async` one.

    That is where TRL runs them. A function may use `signal.alarm`, or redirect stdout.
    """

    def __init__(self) -> None:
        self.waited = 0.0  # The seconds for which its calls have held up the trainer, idly.

    def start(self, name: str, work: Work) -> "Future[Any]":
        future: Future[Any] = Future()
        idle = time.perf_counter() - time.thread_time()
        with users_code(name):
            _settle(future, work)
        self.waited += time.perf_counter() - time.thread_time() - idle
        if not future.exception() and inspect.isawaitable(future.result()):
            return on_event_loop(future.result())
        return future

    def close(self) -> None:
        """Says that no more calls will come."""


class ThreadCaller(Caller):
    """Runs the calls in their order, in a thread of its own.

    It is a daemon, unlike an executor's, so a call that hangs does not keep the process alive.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calls = queue.SimpleQueue[tuple[Future[Any], Work] | None]()
        threading.Thread(target=self._serve, daemon=True).start()

    def start(self, name: str, work: Work) -> "Future[Any]":
        def to_the_end() -> Any:
            result = work()
            return on_event_loop(result).result() if inspect.isawaitable(result) else result

        future: Future[Any] = Future()
        self._calls.put((future, to_the_end))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for future, work in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    _settle(future, work)
                except BaseException as error:  # Or the trainer would wait for ever.
                    future.set_exception(error)


def _settle(future: "Future[Any]", work: Work) -> None:
    try:
        future.set_result(work())
    except (Exception, SystemExit) as error:
        future.set_exception(error)
