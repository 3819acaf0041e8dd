"""The arguments of tool calls, as an object or as JSON text.

OpenAI's data has text. Most chat templates want an object, and would quote a text again.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from rlhf_ext._data import Turn, is_blank, parsed


def as_object(arguments: Any) -> Any:
    """The object that `arguments` spell, or `arguments` unchanged if they spell none."""
    if is_blank(arguments):
        return {}
    found = arguments
    while isinstance(found, str):  # Some tools encode the text a second time.
        found = parsed(found)
    return found if isinstance(found, dict) else arguments


def as_text(arguments: Any) -> str:
    """The arguments as JSON text, spaced as a template's `tojson` spaces it."""
    found = as_object(arguments)
    return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False, default=str)


def with_arguments(turns: Sequence[Turn], convert: Callable[[Any], Any]) -> list[Turn]:
    """A copy of the turns in which the arguments of every call are converted."""

    def converted(call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return call | {"function": converted(call["function"])}
        return call | {"arguments": convert(call["arguments"])} if "arguments" in call else call

    return [
        one | {"tool_calls": list(map(converted, one["tool_calls"]))}
        if one.get("tool_calls")
        else one
        for one in turns
    ]
