"""Imports the user's own functions, named as `module:function` or `file.py:function`."""

import contextlib
import functools
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlhf_ext._errors import UserValueError
from rlhf_ext._runs._signals import interruptible

_FUNCTION = re.compile(r"(.+\.py|[\w.]+):([\w.]+)")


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


def import_function(name: str) -> Callable[..., Any]:
    """Imports the function that `name` names. What it raises is reported as the user's error."""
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

    @functools.wraps(function, updated=())  # Its signature says which columns it takes.
    def call(*arguments: Any, **columns: Any) -> Any:
        try:
            return function(*arguments, **columns)
        except Exception as error:
            raise UserValueError(f"{name} raised {_failure(error)}") from error

    return call
