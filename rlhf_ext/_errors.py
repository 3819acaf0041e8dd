"""Exception classes that say whose fault an error is. Callers see the built-in classes."""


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
