"""Dataclasses of settings, whose fields carry their own help and limits.

A command's settings are composed of groups. Flags and TOML files see them as one flat list.
"""

import dataclasses
import inspect
import math
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from rlhf_ext._arguments import number, option, positive
from rlhf_ext._errors import ArgumentTypeError, ArgumentValueError, UserTypeError, UserValueError

_T = TypeVar("_T")
_S = TypeVar("_S", bound="Settings")


@dataclasses.dataclass(frozen=True)
class Setting:
    """The description of one setting: its name, type, default, help and limits. See `setting`."""

    name: str
    kind: type  # `tuple` for a tuple of strings.
    optional: bool  # Whether it may be None.
    section: str  # The first line of its group's docstring.
    default: Any
    help: str
    low: float
    high: float
    above_zero: bool
    choices: Sequence[str]
    may_change: bool
    metavar: str | None
    keywords: Sequence[str]

    def checked(self, value: Any) -> Any:
        """Checks `value` against this setting's type and limits, and returns it in that type."""
        try:
            return self._checked(value)
        except ArgumentTypeError as error:
            raise UserTypeError(*error.args) from None
        except ArgumentValueError as error:
            raise UserValueError(*error.args) from None
        except OverflowError:
            raise UserValueError(f"{self.name} must be finite") from None

    def _checked(self, value: Any) -> Any:
        name, kind = self.name, self.kind
        if value is None and self.optional:
            return None
        if kind is float:
            value = positive(name, value) if self.above_zero else value
            if not math.isfinite(number(name, value, self.low, self.high)):
                raise UserValueError(f"{name} must be finite, got {value}")
            return float(value)
        if kind is tuple:
            is_list = isinstance(value, tuple | list)
            if not is_list or not all(isinstance(s, str) and s for s in value):
                raise UserTypeError(f"{name} must be a list of non-empty strings, got {value!r}")
            value = tuple(value)
        elif not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            article = "an" if kind is int else "a"
            raise UserTypeError(f"{name} must be {article} {kind.__name__}, got {value!r}")
        if kind is int and value < self.low:
            raise UserValueError(f"{name} must be at least {self.low}, got {value}")
        if kind is int and value > self.high:
            raise UserValueError(f"{name} must be at most {self.high}, got {value}")
        if self.choices:
            for chosen in value if kind is tuple else [value]:
                option(name, chosen, self.choices)
        return value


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
    keywords: Sequence[str] = (),
) -> _T:
    """Declares a field that is one setting.

    `may_change` lets a resumed run have another value than it began with. `metavar` names a flag's
    value: "TEXT" takes escapes, and any other may be a path, unless it is one of `keywords`.
    """
    limits = {"low": low, "high": high, "above_zero": above_zero, "choices": choices}
    flag = {"help": help, "metavar": metavar, "keywords": keywords}
    return dataclasses.field(default=default, metadata={"may_change": may_change, **flag, **limits})


def group(prefix: str = "", **replaced: Any) -> Any:
    """Declares a field that is a group of settings, whose names get `prefix`.

    A keyword replaces the `setting(...)` of that name, for this use of the group only.
    """
    return dataclasses.field(metadata={"prefix": prefix, "replaced": replaced})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of every dataclass of settings. It checks each value on construction."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if not _is_group(field):
                value = _described(type(self), field, field).checked(getattr(self, field.name))
                object.__setattr__(self, field.name, value)


def _is_group(field: dataclasses.Field[Any]) -> bool:
    return "prefix" in field.metadata


def _described(
    owner: type, field: dataclasses.Field[Any], declared: dataclasses.Field[Any]
) -> Setting:
    hint: Any = field.type
    optional = isinstance(hint, types.UnionType)
    hint = typing.get_args(hint)[0] if optional else hint
    home = next(c for c in owner.__mro__ if field.name in inspect.get_annotations(c))
    section = (home.__doc__ or "").partition("\n")[0].rstrip(".")
    kind = typing.get_origin(hint) or hint
    return Setting(field.name, kind, optional, section, declared.default, **declared.metadata)


def settings_in(
    kind: Any, prefix: str = "", replaced: Mapping[str, Any] = {}
) -> dict[str, Setting]:
    """Every setting of the dataclass `kind` and of its groups, by its flat name."""
    found: dict[str, Setting] = {}
    for field in dataclasses.fields(kind):
        if _is_group(field):
            inner = prefix + field.metadata["prefix"]
            found |= settings_in(field.type, inner, field.metadata["replaced"])
        else:
            described = _described(kind, field, replaced.get(field.name, field))
            found[prefix + field.name] = dataclasses.replace(described, name=prefix + field.name)
    return found


def flattened(settings: Settings, prefix: str = "") -> dict[str, Any]:
    """Every value in `settings` and in its groups, by its flat name."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if _is_group(field):
            values |= flattened(value, prefix + field.metadata["prefix"])
        else:
            values[prefix + field.name] = value
    return values


def composed(kind: type[_S], values: Mapping[str, Any]) -> _S:
    """Builds `kind` from flat values: the inverse of `flattened`.

    Missing values take their defaults, and unknown names are ignored.
    """
    flat = {name: s.checked(values.get(name, s.default)) for name, s in settings_in(kind).items()}

    def build(kind: Any, prefix: str) -> Any:
        return kind(
            **{
                field.name: build(field.type, prefix + field.metadata["prefix"])
                if _is_group(field)
                else flat[prefix + field.name]
                for field in dataclasses.fields(kind)
            }
        )

    return build(kind, "")


def check_continues(settings: Settings, earlier: Mapping[str, Any]) -> None:
    """Raises unless a run begun with the `earlier` values may go on with these settings."""
    values = flattened(settings)
    for name, described in settings_in(type(settings)).items():
        if described.may_change:
            continue
        if (then := described.checked(earlier.get(name, described.default))) != values[name]:
            raise UserValueError(
                f"{name} must stay {then!r}, as in the run to resume, got {values[name]!r}"
            )
