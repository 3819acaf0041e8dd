"""Conversations, and the cells of a table that hold one."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlhf_ext._data._tables import Row

Turn = dict[str, str]  # A "role" and a "content", as chat templates take them.

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_MESSAGES = re.compile(r"""\[?\s*\{\s*['"](role|content|from|value)['"]\s*:.*[\]}]""", re.DOTALL)
# A string, or the gap that NumPy leaves between two items in place of a comma.
_STRING_OR_GAP = re.compile(
    r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")(\s+(?=['"]))?|(\})(\s+(?=\{))"""
)


class Prompt(str):
    """A prompt from a row or a conversation. As a string, it is the text that people read."""

    turns: Sequence[Turn]  # What the model gets.
    given: str | list[Turn]  # What a reward function gets.
    columns: Mapping[str, Any]  # The row's other cells, under their names as written.
    place: str = ""  # Where the row is in its file, for messages.
    unread: Sequence[str] = ()  # The row's columns that seem part of the prompt, and are not in it.

    @classmethod
    def of(
        cls,
        turns: Sequence[Turn],
        given: str | list[Turn] | None = None,
        columns: Mapping[str, Any] = {},
    ) -> "Prompt":
        prompt = cls(transcript(turns))
        prompt.turns, prompt.columns = turns, columns
        prompt.given = transcript(turns) if given is None else given
        return prompt

    def at(self, place: str, unread: Sequence[str] = ()) -> "Prompt":
        """Notes the row that this prompt is from, and returns it."""
        self.place, self.unread = place, unread
        return self


def place_of(prompt: str, index: int | None = None) -> str:
    """Names a prompt in a message: by its row, or else by its index and its first words."""
    name = "the prompt" if index is None else f"prompt {index}"
    return getattr(prompt, "place", "") or f"{name} ({prompt[:40]!r})"


def turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def turns_of(prompt: str) -> list[Turn]:
    """A prompt as a conversation. A plain text is one turn of the user's."""
    return list(prompt.turns) if isinstance(prompt, Prompt) else [turn("user", prompt)]


def transcript(turns: Sequence[Turn]) -> str:
    """A conversation as plain text. A single turn is just its content."""
    if len(turns) == 1:
        return turns[0]["content"]
    return "\n\n".join(f"{one['role']}: {one['content']}" for one in turns)


def parsed(text: str) -> Any:
    """Parses a list or a dict in a spreadsheet's cell, as JSON, Python or NumPy writes one.

    Returns None if it is none of those.
    """
    as_python = _STRING_OR_GAP.sub(lambda m: (m[1] or m[3]) + "," * bool(m[2] or m[4]), text)
    for parse, source in ((json.loads, text), (ast.literal_eval, as_python.strip())):
        try:
            return parse(source)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def text_or_turns(row: Row, name: str, parse: bool = True) -> str | list[Turn]:
    """Reads a cell as text, or as a conversation in OpenAI's or ShareGPT's form.

    With `parse`, a spreadsheet's cell that spells out a conversation is one.
    """
    if name not in row.cells:
        raise row.error(f"there is no {name or 'bare string, as in the first row'}")
    cell, name = row.cells[name], name or "a prompt"
    if parse and row.is_text and _MESSAGES.fullmatch(cell.strip()):
        is_list = cell.strip().startswith("[")
        if (found := parsed(cell)) is None and is_list:
            raise row.error(f"{name} looks like a list, but is not one: {cell!r:.60}")
        # A reply may well be a JSON object with a key such as "value".
        cell = found if is_list or _is_message(found) else cell
    cell = [cell] if _is_message(cell) else cell
    if isinstance(cell, list | tuple) and cell and all(isinstance(m, Mapping) for m in cell):
        return [_turn_of(row, name, message, len(cell) == 1) for message in cell]
    return row.checked_text(name, "" if cell is None or cell == [] else cell)


def _is_message(value: Any) -> bool:
    keys = set(value) if isinstance(value, Mapping) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _turn_of(row: Row, name: str, message: Mapping[str, Any], alone: bool) -> Turn:
    role = message.get("role") or message.get("from") or "user" * alone
    content = message.get("content", message.get("value"))
    if message.get("tool_calls") or message.get("function_call"):
        raise row.error(f"{name} holds a tool call, and only text is supported")
    if not role or not isinstance(role, str) or content is None:
        raise row.error(f"each message in {name} needs a role and a content, got {message!r:.60}")
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        if others := [part.get("type") for part in content if part.get("text") is None]:
            raise row.error(f"{name} holds a part of type {others[0]}, and only text is supported")
        content = "".join(row.checked_text(name, part["text"]) for part in content)
    role = role.strip().casefold()
    return turn(_SHAREGPT_ROLES.get(role, role), row.checked_text(name, content))
