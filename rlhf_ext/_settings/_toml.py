"""Reads and writes settings as TOML files."""

import difflib
import warnings
from pathlib import Path
from typing import Any

from rlhf_ext._data import check_version, read_text
from rlhf_ext._errors import UserError, UserValueError
from rlhf_ext._settings._fields import settings_in
from rlhf_ext._settings._formats import FORMAT, REMOVED, removed_in_use
from rlhf_ext._settings._groups import CommandSettings

NONE = "none"  # TOML has no null.
_NOT_SAVED = ("out", "resume")


def read_toml(path: Path) -> dict[str, Any]:
    """Reads a TOML file's values, checking only the format's version."""
    import tomlkit

    try:
        values = tomlkit.parse(read_text(path)).unwrap()
    except (tomlkit.exceptions.TOMLKitError, RecursionError) as error:
        raise UserValueError(f"{path} is not valid TOML: {error}") from error
    check_version(path, values.get("format", FORMAT), FORMAT)
    return values


def from_toml(kind: type[CommandSettings], path: Path) -> dict[str, Any]:
    """Reads and checks a TOML file's settings for this command. Returns them by flat name.

    Among them are the file's `format`, if it names one, and any removed settings, for `migrated`.
    """
    known, found = settings_in(kind), read_toml(path)
    values = {"format": found.pop("format")} if "format" in found else {}
    for key, value in found.items():
        name = key.replace("-", "_")
        if name in REMOVED:
            values[name] = value
            continue
        if name not in known and name in ("run", *kind.ignored):
            continue
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            hint = f": did you mean {near[0]}?" if near else ""
            hint = ": settings go at the top, under no heading" if isinstance(value, dict) else hint
            raise UserValueError(f"{path}: there is no setting {key}{hint}")
        if name in values:
            raise UserValueError(f"{path}: {name} is set twice")
        if known[name].kind in (int, float) and str(value).lower() == NONE:
            value = None
        try:
            values[name] = known[name].checked(value)
        except UserError as error:
            raise UserValueError(f"{path}: {error}") from error
    for name in removed_in_use(values):
        if values.get("format", FORMAT) == FORMAT:
            raise UserValueError(f"{path}: {name} was removed: {REMOVED[name]}")
        warnings.warn(
            f"{path}: {name} was removed, so the data are read without it.",
            stacklevel=1,
        )
    return values


def to_toml(settings: CommandSettings, **facts: str) -> str:
    """Formats settings as a file for `--config`. `facts` go under [run], which that ignores."""
    import tomlkit

    known = settings_in(type(settings))
    values: dict[str, Any] = {"format": FORMAT}
    for name, value in sorted(settings.in_use().items()):
        if name not in _NOT_SAVED and (value is not None or known[name].kind in (int, float)):
            values[name] = NONE if value is None else value
    return tomlkit.dumps(values | ({"run": facts} if facts else {}))
