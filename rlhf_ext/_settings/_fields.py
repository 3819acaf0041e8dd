"""Dataclasses of settings, whose fields carry their own help, and limits that pydantic checks.

A command's settings are composed of groups. Flags and TOML files see them as one flat list.
"""

import dataclasses
import functools
import inspect
import os
import types
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import Field, JsonValue, TypeAdapter, ValidationError

from rlhf_ext._errors import UserTypeError, UserValueError

_T = TypeVar("_T")
_S = TypeVar("_S", bound="Settings")
Holds = Literal["text", "data", "source"]


@dataclasses.dataclass(frozen=True)
class Setting:
    """The description of one setting. See `setting`."""

    name: str
    kind: type  # Of the value, or for a tuple of each item.
    is_tuple: bool
    optional: bool  # Whether it may be None.
    section: str  # The first line of its group's docstring.
    default: Any
    help: str
    choices: Sequence[str]
    may_change: bool
    holds: Holds | None
    one_or_more: bool
    metavar: str | None
    keywords: Sequence[str]
    limits: Mapping[str, Any]

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        finite: Any = {"allow_inf_nan": False} if self.kind is float else {}
        hint: Any = Annotated[self.kind, Field(strict=True, **finite, **self.limits)]
        hint = Annotated[str, Field(min_length=1)] if self.is_tuple and self.kind is str else hint
        hint = dict[str, JsonValue] if self.kind is dict else hint
        hint = Literal[tuple(self.choices)] if self.choices else hint
        hint = types.GenericAlias(tuple, (hint, ...)) if self.is_tuple else hint
        return TypeAdapter(hint)

    def checked(self, value: Any) -> Any:
        """Checks `value` against this setting's type and limits, and returns it in that type."""
        if self.one_or_more and isinstance(value, str):
            value = (value,)
        if self.holds == "data" and isinstance(value, os.PathLike):
            value = os.fspath(value)
        try:
            return None if value is None and self.optional else self._adapter.validate_python(value)
        except ValidationError as error:
            first = error.errors()[0]
            kind = UserTypeError if first["type"].endswith("_type") else UserValueError
            expected = first["msg"].partition("should ")[2]
            raise kind(f"{self.name} must {expected}, got {value!r:.80}") from None


def setting(
    default: _T,
    help: str,
    *,
    choices: Sequence[str] = (),
    may_change: bool = False,
    holds: Holds | None = None,
    one_or_more: bool = False,
    metavar: str | None = None,
    keywords: Sequence[str] = (),
    **limits: float,
) -> _T:
    """Declares a field that is one setting. `limits` are pydantic's `ge`, `gt` and `le`.

    Args:
        may_change: a resumed run may have another value than it began with.
        holds: what a string stands for. A flag for "text" takes escapes. "data" names rows or a
            book, and "source" a model, a run or a function: a command makes their paths absolute.
        one_or_more: of a tuple, that its flag needs a value and that one value needs no list.
        metavar: the name of the flag's value in `--help`.
        keywords: values that are never paths.
    """
    described = {
        "help": help,
        "choices": choices,
        "may_change": may_change,
        "holds": holds,
        "one_or_more": one_or_more,
        "metavar": metavar,
        "keywords": keywords,
        "limits": limits,
    }
    return dataclasses.field(default=default, metadata=described)


def group(prefix: str = "") -> Any:
    """Declares a field that is a group of settings, whose names get `prefix`."""
    return dataclasses.field(metadata={"prefix": prefix})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of every dataclass of settings. It checks each value on construction."""

    def __post_init__(self) -> None:
        described = settings_in(type(self))
        for field in dataclasses.fields(self):
            if "prefix" not in field.metadata:
                value = described[field.name].checked(getattr(self, field.name))
                object.__setattr__(self, field.name, value)


def settings_in(kind: Any, prefix: str = "") -> Mapping[str, Setting]:
    """Every setting of the dataclass `kind` and of its groups, by its flat name."""
    return _described(kind, prefix)


@functools.cache
def _described(kind: Any, prefix: str) -> Mapping[str, Setting]:
    found: dict[str, Setting] = {}
    for field in dataclasses.fields(kind):
        if "prefix" in field.metadata:
            found |= settings_in(field.type, prefix + field.metadata["prefix"])
            continue
        optional = isinstance(field.type, types.UnionType)
        hint: Any = get_args(field.type)[0] if optional else field.type
        home = next(c for c in kind.__mro__ if field.name in inspect.get_annotations(c))
        name, section = prefix + field.name, home.__doc__.partition("\n")[0].rstrip(".")
        is_tuple = get_origin(hint) is tuple
        own = get_args(hint)[0] if is_tuple else get_origin(hint) or hint
        found[name] = Setting(
            name, own, is_tuple, optional, section, field.default, **field.metadata
        )
    return found


def flattened(settings: Settings, prefix: str = "") -> dict[str, Any]:
    """Every value in `settings` and in its groups, by its flat name."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if "prefix" in field.metadata:
            values |= flattened(value, prefix + field.metadata["prefix"])
        else:
            values[prefix + field.name] = value
    return values


def composed(kind: type[_S], values: Mapping[str, Any], prefix: str = "") -> _S:
    """Builds `kind` from flat values: the inverse of `flattened`. It ignores unknown names."""
    given: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        if "prefix" in field.metadata:
            given[field.name] = composed(field.type, values, prefix + field.metadata["prefix"])  # type: ignore[arg-type]
        elif (name := prefix + field.name) in values:
            given[field.name] = settings_in(kind, prefix)[name].checked(values[name])
    return kind(**given)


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
