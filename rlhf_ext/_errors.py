"""Exception classes that say whose fault an error is. Callers see the built-in classes."""

import importlib.util


class ArgumentError(Exception):
    """An op was called with an argument that it does not take."""


class ArgumentValueError(ArgumentError, ValueError):
    """An argument has the right type, but a wrong value or shape."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has the wrong type or dtype."""


class UserError(Exception):
    """An error that the user can fix by changing a setting, a file, a model or a reward.

    The command line prints these in one line. Anything else is a bug, and keeps its traceback.
    """


class UserValueError(UserError, ValueError):
    """Something that the user gave is wrong or missing."""


class UserTypeError(UserError, TypeError):
    """Something that the user gave has the wrong type."""


class NotFiniteError(UserError, FloatingPointError):
    """Training has produced NaN or infinity."""


def require(extra: str | None, *modules: str) -> None:
    """Raises unless `modules` are installed. The error tells the user to install `extra`."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserValueError(
                f"this needs {module}: in the checkout, run pip install '.[{extra}]'"
            )
