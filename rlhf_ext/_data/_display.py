"""Prepares conversations, responses and figures for people to read, on a page or in a terminal.

It gives plain data, and no markup: a page puts every text in as text.
"""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf_ext._data._conversations import Turn
from rlhf_ext._data._weights import LOSS_FIELDS

STYLES = Path(__file__).with_name("texts.css")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_NOT_SHOWN = ("role", "content", "name", "tool_calls", "id", "tool_call_id", *LOSS_FIELDS)
_CODE = re.compile(r"```|\n(?: {2,}|\t)\S")
_LONG_START = 80  # Characters. A shorter start that texts share is quickly read again.
_SPACES = {"\n": "newline", "\t": "tab", " ": "space"}


def unsigned_zeros(text: str) -> str:
    """Formatted figures, without the sign of any that is rounded to 0."""
    return re.sub(r"[-+](?=0(\.0+)?(?!\d|\.\d))", "", text)


def blocks_of(turns: Sequence[Turn], options: Mapping[str, Any] = {}) -> list[dict[str, Any]]:
    """A block for each turn, after one for any tools or documents among a template's `options`.

    A block has a `role`, a `title` and `parts`. A part has a `text`, and its `kind`: "text",
    "code", "call", "result", or "aside" for reasoning and the like. The last three have a `title`.
    """
    given = (
        {"role": "setup", "title": key, "parts": [_part("code", _json(x)) for x in options[key]]}
        for key in ("tools", "documents")
        if options.get(key)
    )
    return [*given, *map(_block_of, turns)]


def _block_of(one: Turn) -> dict[str, Any]:
    role, content = one["role"], one["content"]
    others = {key: x for key, x in one.items() if key not in _NOT_SHOWN and x}
    parts = [
        _part("aside", _json(x), "reasoning" if key in REASONING_FIELDS else key)
        for key, x in others.items()
    ]
    if role == "tool":
        parts.append(_part("result", _json(content), "result"))
    elif content or not (parts or one.get("tool_calls")):
        parts.append(_part("code" if _CODE.search(_json(content)) else "text", _json(content)))
    parts += (_part("call", _call_text(call), "calls") for call in one.get("tool_calls") or ())
    title = f"{role}: {one['name']}" if one.get("name") else role
    return {"role": role, "title": title, "parts": parts}


def _part(kind: str, text: str, title: str = "") -> dict[str, str]:
    return {"kind": kind, "text": text, "title": title}


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _call_text(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, dict) else call
    if not isinstance(function, dict) or "name" not in function:
        return _json(call)
    return f"{function['name']}({_json(function.get('arguments') or '')})"


def side_by_side(texts: Sequence[str]) -> list[dict[str, Any]]:
    """Marks responses so that a reader can tell them apart.

    Each gets `is_code`, `same_as` (the index of an earlier one with the same text, or None) and
    `pieces`, which are pairs of a kind and a part of the text. The kind "shared" is a start that
    others have too. Where responses differ only in spaces or invisible characters, each of those is
    a piece: a "space", a "tab", a "newline" or "hidden". Any other piece has the kind "".
    """
    is_code, seen = any(map(_CODE.search, texts)), list(map(_visible, texts))
    marked = []
    for at, text in enumerate(texts):
        others = [other for other in texts if other != text]
        alike = [x for x, shown in zip(texts, seen, strict=True) if x != text and shown == seen[at]]
        shared = len(os.path.commonprefix([text, *(alike or others)])) if others else 0  # noqa: RUF071
        # Back to the start of a word, so that no letter is parted from its accent.
        shared = max(text.rfind(space, 0, shared) + 1 for space in _SPACES)
        shared = shared if shared >= _LONG_START else 0
        pieces = [("shared", text[:shared]), *(_spelled_out if alike else _plain)(text[shared:])]
        first = texts.index(text)
        marked.append(
            {
                "pieces": [piece for piece in pieces if piece[1]],
                "is_code": is_code,
                "same_as": first if first < at else None,
            }
        )
    return marked


def _is_invisible(letter: str) -> bool:
    return letter.isspace() or unicodedata.category(letter) in ("Cf", "Cc")


def _visible(text: str) -> str:
    return "".join(letter for letter in text if not _is_invisible(letter))


def _plain(text: str) -> list[tuple[str, str]]:
    return [("", text)]


def _spelled_out(text: str) -> list[tuple[str, str]]:
    invisible = "".join({letter for letter in text if _is_invisible(letter)})
    parts = re.split(f"([{re.escape(invisible)}])", text) if invisible else [text]
    return [(_SPACES.get(part, "hidden") if at % 2 else "", part) for at, part in enumerate(parts)]
