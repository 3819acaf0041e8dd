"""Conversations, and the cells of a table that hold one."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlhf_ext._data._rows import Row, is_blank, parsed

Turn = dict[str, Any]  # A "role", a "content" and whatever else the message held.

# The names that ShareGPT's data and OpenAI's former API have for the usual roles.
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
_MESSAGES = re.compile(r"""\[?\s*\{\s*['"](role|content|from|value)['"]\s*:.*[\]}]""", re.DOTALL)


def turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def transcript(turns: Sequence[Turn]) -> str:
    """A conversation as plain text, with its tool calls. A single turn is just its content."""
    calls = (json.dumps(t["tool_calls"], default=str) if "tool_calls" in t else "" for t in turns)
    texts = [one["content"] + call for one, call in zip(turns, calls, strict=True)]
    named = (f"{one['role']}: {text}" for one, text in zip(turns, texts, strict=True))
    return texts[0] if len(turns) == 1 else "\n\n".join(named)


def text_or_turns(row: Row, name: str) -> str | list[Turn]:
    """Reads a cell as text, or as messages. A spreadsheet's cell may spell them."""
    if name not in row.cells:
        raise row.error(f"there is no {name or 'bare string, as in the first row'}")
    cell, name = row.unpadded(name), name or "a prompt"
    if row.source == "text" and _MESSAGES.fullmatch(cell.strip()):
        is_list = cell.strip().startswith("[")
        if (found := parsed(cell)) is None and is_list:
            raise row.error(f"{name} looks like a list, but is not one: {cell!r:.60}")
        # A reply may well be a JSON object with a key such as "value".
        cell = found if is_list or _is_message(found) else cell
    cell = [cell] if _is_message(cell) else cell
    if isinstance(cell, list | tuple) and cell and all(isinstance(m, Mapping) for m in cell):
        return [_turn_of(row, name, message, len(cell) == 1) for message in cell]
    return row.checked_text(name, "" if cell is None or cell == [] else cell)


def structured(row: Row, name: str, value: Any, kind: type = list) -> Any:
    """Reads a list of objects, or one object, of which any level may be JSON text."""
    found: Any = parsed(value) if isinstance(value, str) else value
    found = [found] if kind is list and isinstance(found, dict) else found
    if not isinstance(found, kind) and not (kind is dict and callable(found)):
        raise row.error(f"{name} must hold JSON objects, got {value!r:.60}")
    if isinstance(found, list):
        return [structured(row, name, item, dict) for item in found]
    return found


def as_tool(function: Any) -> Any:
    """A function, or a call of one, in the wrapping that `tools` and `tool_calls` give it."""
    is_bare = isinstance(function, dict) and "function" not in function
    return {"type": "function", "function": function} if is_bare else function


def _is_message(value: Any) -> bool:
    keys = set(value) if isinstance(value, Mapping) else set()
    says = keys & {"content", "tool_calls", "function_call"}
    return ("role" in keys and bool(says)) or keys >= {"from", "value"}


def _turn_of(row: Row, name: str, message: Mapping[str, Any], alone: bool) -> Turn:
    rest = {key: x for key, x in message.items() if not is_blank(x) or key in ("content", "value")}
    role = rest.pop("role" if "role" in rest else "from", "user" * alone)
    content = rest.pop("content" if "content" in rest else "value", None)
    if role == "function_call":  # ShareGPT's.
        role, content, rest["function_call"] = "assistant", "", content or ""
    if "tool_calls" in rest:
        content, rest["tool_calls"] = content or "", structured(row, name, rest["tool_calls"])
    if "function_call" in rest:  # OpenAI's former field. Some logs repeat it in `tool_calls`.
        calls = list(map(as_tool, structured(row, name, rest.pop("function_call"))))
        known = [call.get("function") for call in rest.setdefault("tool_calls", [])]
        rest["tool_calls"] += [call for call in calls if call["function"] not in known]
        content = content or ""
    if not role or not isinstance(role, str) or content is None:
        raise row.error(f"each message in {name} needs a role and a content, got {message!r:.60}")
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        content = "".join(_text_of(row, name, part) for part in content)
    role = role.strip().casefold()
    role = _ROLES.get(role, role)
    return turn(role, row.checked_text(name, content)) | rest


def _text_of(row: Row, name: str, part: Mapping[str, Any]) -> str:
    keys = [key for key, value in part.items() if value is not None and key != "type"]
    if keys not in (["text"], ["value"]) or not (part.get("type") or "text").endswith("text"):
        kind = f"a part of type {part.get('type')} with {', '.join(keys) or 'no text'}"
        raise row.error(f"{name} holds {kind}, and only text is supported")
    return row.checked_text(name, part[keys[0]])
