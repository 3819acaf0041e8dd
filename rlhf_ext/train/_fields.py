"""Dataclasses of settings, whose fields carry their own help and limits."""

import dataclasses
import math
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from rlhf_ext._arguments import number, option, positive
from rlhf_ext.train._presets import PRESETS

_T = TypeVar("_T")


def setting(
    default: _T,
    help: str,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    above_zero: bool = False,
    choices: Sequence[str] = (),
    may_change: bool = False,
    metavar: str | None = None,
) -> _T:
    """`may_change` marks a setting that a resumed run need not share with its beginning.

    `metavar` names a flag's value. "TEXT" takes escapes, and any other may be a path.
    """
    limits = {"low": low, "high": high, "above_zero": above_zero, "choices": choices}
    return dataclasses.field(
        default=default,
        metadata={"help": help, "may_change": may_change, "metavar": metavar, **limits},
    )


def kind_of(field: dataclasses.Field[Any]) -> tuple[type, bool]:
    """The field's type, which is `tuple` for a tuple of strings, and whether it may be None."""
    hint: Any = field.type
    optional = isinstance(hint, types.UnionType)
    hint = typing.get_args(hint)[0] if optional else hint
    return typing.get_origin(hint) or hint, optional


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    _ignored: ClassVar[Collection[str]] = ()  # In a file that also serves other commands.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, checked(field, getattr(self, field.name)))

    @classmethod
    def _preset(cls, name: str) -> Mapping[str, Any]:
        return PRESETS[name]

    @classmethod
    def _among(cls: type[_T], values: Mapping[str, Any]) -> _T:
        names = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
        return cls(**{name: value for name, value in values.items() if name in names})

    def _check_continues(self, earlier: Mapping[str, Any]) -> None:
        """Raises unless a run begun with the `earlier` settings may go on with these."""
        for field in dataclasses.fields(self):
            now = getattr(self, field.name)
            if field.name not in earlier or field.metadata["may_change"]:
                continue
            if (then := checked(field, earlier[field.name])) != now:
                raise ValueError(
                    f"{field.name} must stay {then!r}, as in the run to resume, got {now!r}"
                )


def checked(field: dataclasses.Field[Any], value: Any) -> Any:
    name, limits, (kind, optional) = field.name, field.metadata, kind_of(field)
    if value is None and optional:
        return None
    if kind is float:
        value = positive(name, value) if limits["above_zero"] else value
        if not math.isfinite(number(name, value, limits["low"], limits["high"])):
            raise ValueError(f"{name} must be finite, got {value}")
        return float(value)
    if kind is tuple:
        if not isinstance(value, tuple | list) or not all(isinstance(s, str) and s for s in value):
            raise TypeError(f"{name} must be a list of non-empty strings, got {value!r}")
        value = tuple(value)
    elif not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise TypeError(
            f"{name} must be {'an' if kind is int else 'a'} {kind.__name__}, got {value!r}"
        )
    if kind is int and value < limits["low"]:
        raise ValueError(f"{name} must be at least {limits['low']}, got {value}")
    if kind is int and value > limits["high"]:
        raise ValueError(f"{name} must be at most {limits['high']}, got {value}")
    if limits["choices"]:
        for chosen in value if kind is tuple else [value]:
            option(name, chosen, limits["choices"])
    return value
