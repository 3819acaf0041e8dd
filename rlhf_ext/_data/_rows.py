"""A row of a table, whatever it was read from."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rlhf_ext._errors import UserValueError

# A string; the gap that NumPy leaves between two items for a comma; or its wrapping of a list.
_NUMPY = re.compile(
    r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")(\s+(?=['"]))?|(\})(\s+(?=\{))"""
    r"|array\(|,\s*dtype=object\)"
)


class Row(NamedTuple):
    """A row's cells, by their columns' names in lower case. A bare JSON value's name is blank."""

    place: str  # Where it is in its file, for messages.
    cells: dict[str, Any]
    names: dict[str, str]  # Each column's name as it was written.
    source: str  # "text" if all cells are, as in CSV; "arrow" if objects are padded with nulls.
    types: Mapping[str, Any] = {}  # Each column's type in Arrow, by its name as written, if known.

    def unpadded(self, name: str) -> Any:
        """A cell without the nulls by which Arrow gives a column's objects the same keys."""
        if self.source != "arrow":
            return self.cells[name]
        return _unpadded(self.cells[name], self.types.get(self.names[name]))

    def checked_text(self, name: str, cell: Any) -> str:
        """Checks that `cell` is a string of valid Unicode, and returns it."""
        if not isinstance(cell, str):
            raise self.error(f"{name} must be text, got {cell!r:.60}")
        if not cell.isascii() and re.search("[\ud800-\udfff]", cell):
            raise self.error(f"{name} holds half of a Unicode character")
        return cell

    def error(self, problem: str) -> UserValueError:
        return UserValueError(f"{self.place}: {problem}")


def is_json(kind: Any) -> bool:
    """Whether `kind` is Arrow's type for JSON."""
    return getattr(kind, "extension_name", "") == "arrow.json"


def field_types(kind: Any) -> dict[str, Any]:
    """The types of the fields of an Arrow schema or struct, by name. Empty for any other type."""
    fields = kind if isinstance(kind, Iterable) else ()
    return {field.name.strip(): field.type for field in fields}


def _unpadded(value: Any, kind: Any) -> Any:
    if is_json(kind):  # Nothing pads JSON, so a null in it was written on purpose.
        return value
    if isinstance(value, dict):
        types = field_types(kind)
        return {key: _unpadded(x, types.get(key)) for key, x in value.items() if x is not None}
    if isinstance(value, list):
        return [_unpadded(item, getattr(kind, "value_type", None)) for item in value]
    return value


def column_name(name: str) -> str:
    return name.strip().casefold()


def named_row(
    place: str, cells: Iterable[tuple[Any, Any]], known: Sequence[str], source: str = ""
) -> Row:
    """Makes a row, and refuses one that has a `known` column twice."""
    row = Row(place, {}, {}, source)
    for written, cell in cells:
        if (name := column_name(str(written))) in row.cells and name in known:
            raise row.error(f"two columns are named {name}")
        row.cells[name], row.names[name] = cell, str(written).strip()
    return row


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in ("", "[]", "{}", "null")
    return (
        cell is None
        or (isinstance(cell, list | dict) and not cell)
        or (isinstance(cell, float) and cell != cell)
    )


def parsed(text: str) -> Any:
    """Parses a list or a dict as JSON, Python or NumPy writes one. None if it is none of those."""
    as_python = _NUMPY.sub(lambda m: (m[1] or m[3] or "") + "," * bool(m[2] or m[4]), text)
    for parse, source in ((json.loads, text), (ast.literal_eval, as_python.strip())):
        try:
            return parse(source)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
