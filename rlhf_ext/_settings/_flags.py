"""Turns settings into command-line flags, and reads their values back."""

import argparse
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf_ext._errors import UserValueError
from rlhf_ext._settings._fields import Setting, settings_in
from rlhf_ext._settings._formats import REMOVED
from rlhf_ext._settings._groups import CommandSettings
from rlhf_ext._settings._toml import NONE, from_toml

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_METAVARS = {"text": "TEXT", "data": "FILE", int: "N", float: "X", dict: "JSON"}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nt\\])", lambda found: _ESCAPES[found[1]], text)


def _or_none(kind: type) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        return None if text.lower() == NONE else kind(text)

    parse.__name__ = kind.__name__  # For argparse's message.
    return parse


def _json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error


def _anchored(value: str, is_data: bool) -> str:
    """Makes a path, `file.py:function` or `folder:split` absolute, to resume from anywhere."""
    if value and (path := Path(value).expanduser()).exists():
        return str(path.resolve())
    # A subset or a slice adds colons, as in `folder:main:train[:100]`.
    for end in reversed([at for at, letter in enumerate(value) if at and letter == ":"]):
        place = Path(value[:end]).expanduser()
        if place.is_dir() if is_data else place.suffix == ".py" and place.is_file():
            return f"{place.resolve()}{value[end:]}"
    return value


def _paths(setting: Setting, value: Any) -> Any:
    """Checks and anchors the value, or the values, of a setting that may name a path."""
    if not isinstance(value, str):
        return [_paths(setting, one) for one in value]
    if not value:  # As from a shell's variable that is not set.
        raise UserValueError(f"{_flag(setting.name)} must not be empty")
    return value if value in setting.keywords else _anchored(value, setting.holds == "data")


def _flag_options(setting: Setting) -> dict[str, Any]:
    """How argparse reads the setting's value."""
    kind, choices = setting.kind, setting.choices or None
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    usual = None if choices else _METAVARS.get(setting.holds or kind, "NAME")
    options: dict[str, Any] = {"choices": choices, "metavar": setting.metavar or usual}
    if setting.is_tuple:
        options |= {"nargs": "+" if setting.one_or_more else "*", "action": "extend"}
    if kind in (int, float):
        options["type"] = _or_none(kind) if setting.optional else kind
    elif kind is dict:
        options["type"] = _json_object
    elif setting.holds == "text":
        options["type"] = _unescaped
    return options


def add_flags(parser: argparse.ArgumentParser, kind: type[CommandSettings]) -> None:
    """Adds a flag for each setting, under the heading of its group."""
    help = (
        "a TOML file, with a line for any of the flags below. Those with † may change on resuming"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help=help)
    section = functools.cache(parser.add_argument_group)
    for name, setting in settings_in(kind).items():
        shown = " ".join(setting.default) if setting.is_tuple else setting.default
        help = setting.help + f" (default: {shown})" * (shown not in (None, ""))
        help += " †" * setting.may_change
        section(setting.section).add_argument(
            _flag(name),
            default=argparse.SUPPRESS,
            help=help.replace("%", "%%"),
            **_flag_options(setting),
        )
    for name in REMOVED:
        parser.add_argument(_flag(name), action="store_true", help=argparse.SUPPRESS)


def given_values(kind: type[CommandSettings], args: argparse.Namespace) -> dict[str, Any]:
    """The flat values that the user set. A flag overrides the file."""
    for name, advice in REMOVED.items():
        if getattr(args, name):
            raise UserValueError(f"{_flag(name)} was removed: {advice}")
    values = from_toml(kind, args.config) if args.config else {}
    for name, setting in settings_in(kind).items():
        if name in args:
            values[name] = getattr(args, name)
        if setting.holds not in (None, "text") and values.get(name) is not None:
            values[name] = _paths(setting, values[name])
    if not values.get("out"):
        raise UserValueError("--out is required: the folder for the results")
    return values
