"""Checks that all of a conversation reaches the model, by rendering a mark for each field."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from rlhf_ext._data import LOSS_FIELDS, REASONING_FIELDS, Turn
from rlhf_ext._lm.text._chat import CALL_ID, MARK, Options

# These pair a call with its result, or say what is learned. Many templates have no use for them.
_BOOKKEEPING = ("role", "id", "tool_call_id", "type", "index", *LOSS_FIELDS)
# The tags around reasoning in a turn's text. Templates look for the second, and may cut there.
_THOUGHT_TAGS = (
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>", "<channel|>"),
)
_THOUGHTS = {start: f"the {start} block" for start, _ in _THOUGHT_TAGS}
_MARKS = re.compile(rf"{MARK}n(\d+)z")


def _thought_tags(text: str) -> tuple[str, str] | None:
    return next((tags for tags in _THOUGHT_TAGS if tags[1] in text), None)


def has_reasoning(one: Turn) -> bool:
    """Whether a turn holds reasoning, in a field or in its text."""
    return any(key in one for key in REASONING_FIELDS) or bool(_thought_tags(one["content"]))


def _shape(value: Any, key: str = "") -> Any:
    """The value with each text that is not blank replaced by the same mark."""
    if isinstance(value, dict):
        return {k: x if k in ("role", "type") else _shape(x, k) for k, x in value.items()}
    if isinstance(value, list | tuple):
        return [_shape(item) for item in value]
    if not isinstance(value, str) or not value.strip():
        return value
    if key == "content" and (tags := _thought_tags(value)):
        return MARK.join(tags) + MARK
    return f'{{"x": "{MARK}"}}' if key == "arguments" else CALL_ID if key in _BOOKKEEPING else MARK


class FieldCheck:
    """Finds what a way of rendering leaves out. It renders once for each shape of conversation.

    Args:
        render: takes turns and options, and gives their text.
        source: the template's code, in which any keyword or flag that it reads must be named.
    """

    def __init__(self, render: Callable[[Sequence[Turn], Options], str], source: str) -> None:
        self._render, self._source = render, source
        self._lost_of = functools.lru_cache(1024)(self._lost)

    def left_out(self, turns: Sequence[Turn], options: Options) -> list[tuple[int, str]]:
        """The turn's index and the name of each field that is lost. An option has the index -1."""
        listed = {key: len(options[key]) for key in ("tools", "documents") if key in options}
        others = {key: x for key, x in options.items() if key not in listed}
        return self._lost_of(json.dumps([_shape(turns), listed, others], default=str))

    def is_reasoning(self, key: str) -> bool:
        """Whether `key` holds reasoning: in the text, or in a field that the last reply keeps."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a", key: "a"}]
        return key in _THOUGHTS.values() or (
            key in REASONING_FIELDS and not self.left_out(turns, {})
        )

    def _lost(self, shape: str) -> list[tuple[int, str]]:
        turns, listed, options = json.loads(shape)
        fields: list[tuple[int, str]] = []
        unknown = [(-1, key) for key in options if not self._names(key)]

        def marked(value: Any, *field: Any) -> Any:
            def number(_: object) -> str:
                fields.append(field)
                return f"{MARK}n{len(fields) - 1}z"

            return json.loads(re.sub(MARK, number, json.dumps(value)))

        for at, one in enumerate(turns):
            for key in set(one) - {*_BOOKKEEPING, "name" * (one["role"] == "tool")}:
                if MARK not in json.dumps(one[key]) and key != "content" and not self._names(key):
                    unknown.append((at, key))
                if key == "content" and (tags := _thought_tags(one[key])):
                    thought = marked(MARK.join(tags), at, _THOUGHTS[tags[0]])
                    one[key] = thought + marked(MARK, at, key)
                else:
                    one[key] = marked(one[key], at, key)
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": MARK, "description": "a", "parameters": parameters}
        samples = {"tools": {"type": "function", "function": function}}
        for key, count in listed.items():
            options[key] = marked([samples.get(key, {"title": "a", "text": MARK})] * count, -1, key)
        found = set(map(int, _MARKS.findall(self._render(turns, options))))
        return sorted({*unknown, *(field for n, field in enumerate(fields) if n not in found)})

    def _names(self, key: str) -> bool:
        return bool(re.search(rf"\b{re.escape(key)}\b", self._source))
