"""Settings from flags and TOML files, and back to TOML."""

import argparse
import dataclasses
import difflib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from rlhf_ext.train._fields import Settings, checked, kind_of
from rlhf_ext.train._files import check_version
from rlhf_ext.train._tables import read_text

_S = TypeVar("_S", bound=Settings)

_FORMAT_VERSION = 1
_NONE = "none"  # TOML has no null.
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_NOT_SAVED = ("out", "resume")


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nt\\])", lambda found: _ESCAPES[found[1]], text)


def _or_none(kind: type) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        return None if text.lower() == _NONE else kind(text)

    parse.__name__ = kind.__name__  # For argparse's message.
    return parse


def add_flags(parser: argparse.ArgumentParser, settings: type[Settings]) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="TOML, with a line for any of these flags"
    )
    fields = {field.name: field for field in dataclasses.fields(settings)}
    # A command's own settings first.
    for name in dict.fromkeys(n for c in settings.__mro__ for n in vars(c) if n in fields):
        field = fields[name]
        (kind, optional), metavar = kind_of(field), field.metadata["metavar"]
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind is not bool:
            choices = field.metadata["choices"] or None
            options = {
                "choices": choices,
                **({"nargs": "*", "action": "extend"} if kind is tuple else {}),
                "metavar": metavar
                or (None if choices else {int: "N", float: "X"}.get(kind, "NAME")),
            }
        if kind in (int, float):
            options["type"] = _or_none(kind) if optional else kind
        elif metavar == "TEXT":
            options["type"] = _unescaped
        shown = " ".join(field.default) if isinstance(field.default, tuple) else field.default
        help = field.metadata["help"] + f" (default: {shown})" * (shown not in (None, ""))
        parser.add_argument(
            "--" + name.replace("_", "-"),
            default=argparse.SUPPRESS,
            help=help.replace("%", "%%"),
            **options,
        )


def read_toml(path: Path) -> dict[str, Any]:
    import tomlkit

    try:
        values = tomlkit.parse(read_text(path)).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from error
    check_version(path, values.pop("format", _FORMAT_VERSION), _FORMAT_VERSION)
    return values


def from_toml(settings: type[Settings], path: Path) -> dict[str, Any]:
    fields, values = {field.name: field for field in dataclasses.fields(settings)}, {}
    for key, value in read_toml(path).items():
        name = key.replace("-", "_")
        if name not in fields and name in ("run", *settings._ignored):
            continue
        if name not in fields:
            near = difflib.get_close_matches(name, fields, 1)
            hint = f": did you mean {near[0]}?" if near else ""
            hint = ": settings go at the top, under no heading" if isinstance(value, dict) else hint
            raise ValueError(f"{path}: there is no setting {key}{hint}")
        if name in values:
            raise ValueError(f"{path}: {name} is set twice")
        if kind_of(fields[name])[0] in (int, float) and str(value).lower() == _NONE:
            value = None
        try:
            values[name] = checked(fields[name], value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from error
    return values


def to_toml(settings: Settings, **facts: str) -> str:
    """Fit for `--config`, which takes no notice of the `facts` under [run]."""
    import tomlkit

    values: dict[str, Any] = {"format": _FORMAT_VERSION}
    for field in sorted(dataclasses.fields(settings), key=lambda field: field.name):
        value = getattr(settings, field.name)
        if field.name not in _NOT_SAVED and (
            value is not None or kind_of(field)[0] in (int, float)
        ):
            values[field.name] = _NONE if value is None else value
    return tomlkit.dumps(values | ({"run": facts} if facts else {}))


def _anchored(value: str) -> str:
    """A path, or `file.py:function`, as it can be found from any other folder."""
    file, colon, function = value.rpartition(":")
    if file.endswith(".py") and Path(file).is_file():
        return f"{Path(file).resolve()}{colon}{function}"
    path = Path(value).expanduser()
    return str(path.resolve()) if value and path.exists() else value


def given(settings: type[Settings], args: argparse.Namespace) -> dict[str, Any]:
    """What the user set. A flag overrides the file."""
    values = from_toml(settings, args.config) if args.config else {}
    for field in dataclasses.fields(settings):
        if field.name in args:
            values[field.name] = getattr(args, field.name)
        if values.get(field.name) and field.metadata["metavar"] not in (None, "TEXT", "DIR"):
            values[field.name] = _anchored(values[field.name])
    if not values.get("out"):
        raise ValueError("--out is required: the folder for the results")
    return values


def built(settings: type[_S], values: Mapping[str, Any]) -> _S:
    """Over the preset that `values` names, if any."""
    preset = settings._preset(values["preset"]) if values.get("preset") else {}
    try:
        return settings._among({**preset, **values})
    except TypeError as error:
        raise ValueError(str(error)) from error
