"""Matches the arguments of a trainer's function to those of ours, by name.

A release of a trainer may add arguments, reorder them or change their defaults. So each call is
read by the trainer's own signature, and an argument that ours lacks matters only if it is set.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class NotServedError(ValueError):
    """The ops cannot give the trainer's own result for this call."""


class Binding:
    """Turns a call of the trainer's function into keyword arguments for ours.

    `arguments` uses plain lists and dicts, and not `Signature.bind`, which takes as long as a small
    op and is more for torch.compile to trace.

    Attributes:
        names: those of the trainer's arguments.
        new_defaults: the arguments that both functions take, but with different defaults.
        obstacle: why no call can be bound, or None.
    """

    def __init__(self, theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
        named, own = _named(theirs), _named(ours)
        self.names = tuple(named)
        self._positional = [name for name, p in named.items() if p.kind != p.KEYWORD_ONLY]
        self._defaults = {name: p.default for name, p in named.items() if p.default is not p.empty}
        self._shared = tuple(name for name in named if name in own)
        self.new_defaults = [
            name
            for name in self._shared
            if name in self._defaults and not _same(own[name].default, self._defaults[name])
        ]
        # Ours may do without `self`, as the probe checks what the trainer's function reads from it.
        required = [name for name in named if name not in (*own, *self._defaults, "self")]
        dropped = [name for name, p in own.items() if p.default is p.empty and name not in named]
        self.obstacle = None
        if required:
            self.obstacle = f"it requires {required[0]}, an argument that rlhf_ext does not know"
        elif dropped:
            self.obstacle = f"it no longer takes {dropped[0]}"

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, with the trainer's defaults for those that it leaves out."""
        given = dict(zip(self._positional, args, strict=False))
        given.update(kwargs)
        fits = len(given) == len(args) + len(kwargs)  # None is surplus, or given twice.
        found = self.known({**self._defaults, **given})
        if not fits or len(found) < len(self._shared):
            raise NotServedError("the arguments do not fit the trainer's named ones")
        return found

    def known(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the arguments that ours takes. All others must be at the trainer's defaults."""
        found = {}
        for name, value in given.items():
            if name in self._shared:
                found[name] = value
            elif name != "self" and not self._is_default(name, value):
                raise NotServedError(f"it is given {name}, an argument that rlhf_ext does not know")
        return found

    def _is_default(self, name: str, value: Any) -> bool:
        return name in self._defaults and _same(value, self._defaults[name])


def _named(function: Callable[..., Any]) -> dict[str, Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.kind not in _VARIADIC}


def _same(value: Any, default: Any) -> bool:
    """Whether `value` equals `default`. It never calls the `==` of a tensor or an array."""
    if isinstance(value, (int, float, str)) and isinstance(default, (int, float, str)):
        return value == default
    if isinstance(value, (tuple, list)) and isinstance(default, (tuple, list)):
        return len(value) == len(default) and all(map(_same, value, default))
    return value is default
