"""Conversations, and the cells of a table that hold one."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlhf_ext._data._rows import Row, is_blank, parsed

Turn = dict[str, Any]  # A "role", a "content" and whatever else the message held.

_ROLES = dict.fromkeys(("gpt", "bot", "model"), "assistant") | {"human": "user"}  # ShareGPT's.
_ALL_ROLES = _ROLES | {"ai": "assistant", "chatgpt": "assistant", "observation": "tool"}
_ALL_ROLES |= {"function": "tool"}  # OpenAI's former name.
_MESSAGES = re.compile(r"""\[?\s*\{\s*['"](role|content|from|value)['"]\s*:.*[\]}]""", re.DOTALL)


class Prompt(str):
    """A conversation with the rest of its row. As a string, it is the text that people read."""

    turns: Sequence[Turn]  # What the model gets.
    given: str | list[Turn]  # What a reward function gets.
    as_messages = False  # Whether the user gave it as messages.
    options: Mapping[str, Any] = {}  # For the chat template: `tools`, and any other keywords.
    columns: Mapping[str, Any] = {}  # The row's other cells, under their names as written.
    place = ""  # Where the row is in its file, for messages.
    unread: Sequence[str] = ()  # Columns that seem part of the prompt, and are not in it.
    unused: Sequence[str] = ()  # Columns that only a reward could use.

    @classmethod
    def of(cls, turns: Sequence[Turn], like: str = "", **facts: Any) -> "Prompt":
        """Makes a prompt with these `facts`, and for the rest those of the prompt `like`."""
        prompt = cls(text := transcript(turns))
        given = {"turns": turns, "given": getattr(like, "given", text)}
        vars(prompt).update(getattr(like, "__dict__", {}) | given | facts)
        return prompt


def place_of(prompt: str, index: int | None = None) -> str:
    """Names a prompt in a message: by its row, or else by its index and its first words."""
    name = "the prompt" if index is None else f"prompt {index}"
    return getattr(prompt, "place", "") or f"{name} ({prompt[:40]!r})"


def turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def turns_of(text: str, role: str = "user") -> list[Turn]:
    """A prompt or a reply as a conversation. A plain text is one turn."""
    return list(text.turns) if isinstance(text, Prompt) else [turn(role, text)]


def options_of(prompt: str) -> Mapping[str, Any]:
    return getattr(prompt, "options", {})


def fields_of(text: str) -> str:
    """All that a prompt or a reply holds beyond its text, as JSON. Blank if there is nothing."""
    fields = [
        {k: x for k, x in one.items() if k not in ("role", "content")} for one in turns_of(text)
    ]
    found = [options_of(text), *fields]
    return json.dumps(found, default=str) if any(found) else ""


def transcript(turns: Sequence[Turn]) -> str:
    """A conversation as plain text, with its tool calls. A single turn is just its content."""
    calls = (json.dumps(t["tool_calls"], default=str) if "tool_calls" in t else "" for t in turns)
    texts = [one["content"] + call for one, call in zip(turns, calls, strict=True)]
    named = (f"{one['role']}: {text}" for one, text in zip(turns, texts, strict=True))
    return texts[0] if len(turns) == 1 else "\n\n".join(named)


def text_or_turns(row: Row, name: str, parse: bool = True) -> str | list[Turn]:
    """Reads a cell as text, or as messages. With `parse`, a spreadsheet's cell may spell them."""
    if name not in row.cells:
        raise row.error(f"there is no {name or 'bare string, as in the first row'}")
    cell, name = row.unpadded(name), name or "a prompt"
    if parse and row.source == "text" and _MESSAGES.fullmatch(cell.strip()):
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
    if role == "function_call" and not row.text_only:  # ShareGPT's.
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
    role = (_ROLES if row.text_only else _ALL_ROLES).get(role, role)
    return turn(role, row.checked_text(name, content)) | rest


def _text_of(row: Row, name: str, part: Mapping[str, Any]) -> str:
    keys = [key for key, value in part.items() if value is not None and key != "type"]
    if keys not in (["text"], ["value"]) or not (part.get("type") or "text").endswith("text"):
        kind = f"a part of type {part.get('type')} with {', '.join(keys) or 'no text'}"
        raise row.error(f"{name} holds {kind}, and only text is supported")
    return row.checked_text(name, part[keys[0]])
