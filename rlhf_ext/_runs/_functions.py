"""Imports and calls the user's own functions, named as `module:function` or `file.py:function`."""

import asyncio
import contextlib
import functools
import importlib.util
import os
import re
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from rlhf_ext._errors import UserValueError
from rlhf_ext._runs._signals import interruptible

_FUNCTION = re.compile(r"(.+\.py|[\w.]+):([\w.]+)")
_RAISED_IN = "_raised_in_users_code"


def names_function(name: str) -> bool:
    """Whether `name` has the form `module:function` or `file.py:function`, and is no folder."""
    return bool(_FUNCTION.fullmatch(name)) and not Path(name).is_dir()


@contextlib.contextmanager
def users_code(name: str) -> Iterator[None]:
    """Runs a call of the user's function `name`, which may hang but must not end the process."""
    try:
        with interruptible():
            yield
    except SystemExit as error:
        raise UserValueError(f"{name} called sys.exit({error.code!r})") from error


@contextlib.contextmanager
def blamed(name: str) -> Iterator[None]:
    """Marks an exception from the block as one of the user's function `name`, for `blame_of`."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_RAISED_IN, name)
        raise


def blame_of(error: BaseException) -> str | None:
    """One line about an exception that the user's function has raised. None for any other."""
    name = vars(error).get(_RAISED_IN)
    return name and f"{name} raised {_failure(error)}"


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """A process's one loop: locks and clients are bound to the first loop that they meet."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:  # asyncio leaves the loop if a task calls sys.exit. The task keeps the error.
            with contextlib.suppress(SystemExit):
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


def on_event_loop(result: Awaitable[Any]) -> "Future[Any]":
    """Starts what an `async` function of the user's has returned."""

    async def awaited() -> Any:
        return await result

    return asyncio.run_coroutine_threadsafe(awaited(), _event_loop(os.getpid()))


def _failure(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def _module(source: str) -> Any:
    is_file = source.endswith(".py")
    path = Path(source).resolve()
    # `python -m` and `python FILE` put this folder on the path. An installed command does not.
    if (home := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.insert(0, home)
    if not is_file:
        return importlib.import_module(source)
    # Imported under a unique name, or a file called math.py would clash with Python's module.
    if (name := str(path).replace(".", "_")) not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def import_callable(name: str) -> Callable[..., Any]:
    """Imports the function or the class that `name` names."""
    if not names_function(name):
        raise UserValueError(f"{name} must have the form module:name or file.py:name")
    source, _, attributes = name.rpartition(":")
    try:
        function = _module(source)
        for attribute in attributes.split("."):
            function = getattr(function, attribute)
    except (ImportError, AttributeError, SyntaxError, FileNotFoundError) as error:
        raise UserValueError(f"could not import {name}: {error}") from error
    except (Exception, SystemExit) as error:
        raise UserValueError(f"could not import {name}: {_failure(error)}") from error
    if not callable(function):
        raise UserValueError(f"{name} must be a function, got {type(function).__name__}")
    return function


def import_function(name: str) -> Callable[..., Any]:
    """Imports the function that `name` names. What it raises is reported as the user's error."""
    function = import_callable(name)

    @functools.wraps(function, updated=())  # Its signature says which columns it takes.
    def call(*arguments: Any, **columns: Any) -> Any:
        try:
            return function(*arguments, **columns)
        except Exception as error:
            raise UserValueError(f"{name} raised {_failure(error)}") from error

    return call
