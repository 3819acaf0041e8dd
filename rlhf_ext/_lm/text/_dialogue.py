"""The text of an episode of several turns: replies into messages, and their answers into tokens.

An episode's tokens only grow. An answer is rendered after a stand-in for the reply, and only what
follows the stand-in is kept. So it does not matter if a template would rewrite earlier turns.
"""

import contextlib
import inspect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlhf_ext._data import Turn, as_tool, turn
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.text._calls import as_object
from rlhf_ext._lm.text._chat import (
    ASKED,
    MARK,
    ChatTemplate,
    Options,
    calling,
    common_start,
    without_listings,
)
from rlhf_ext._lm.text._codec import TextCodec

_ADVICE = (
    "Set tokenizer.response_template, or in the command --response-template, to the format of "
    "this model's calls"
)


class Reply(NamedTuple):
    """A reply of the policy's."""

    message: Turn
    fault: str | None = None  # Why it could not be parsed. The message then has its whole text.


class DialogueFormat:
    """Converts between an episode's tokens and its messages, under the codec's chat template.

    With no template, an answer is its messages' texts, and nothing is put around them.
    """

    def __init__(self, codec: TextCodec, strict: bool) -> None:
        self._codec, self._tokenizer, self._strict = codec, codec.tokenizer, strict
        parse = getattr(self._tokenizer, "parse_response", None)
        self._has_parser = bool(parse and "tools" in inspect.signature(parse).parameters)
        has_format = bool(getattr(self._tokenizer, "response_template", None))
        self._parses = self._has_parser and has_format and codec.chat

    def check_calls(self, options: Options) -> None:
        """Refuses a tokenizer that cannot find and answer a call that its own template writes."""
        if not (template := self._codec.template):
            raise UserValueError(
                "tools need a chat template. Without one, use an environment that has a step"
            )
        if not self._has_parser:
            raise UserValueError("tools need transformers 5.15 or later, for parse_response")
        if not self._parses:
            raise UserValueError(f"the tokenizer cannot find tool calls in a reply. {_ADVICE}")
        asked = template.render([ASKED], options)
        whole = template.render([ASKED, calling({"x": MARK})], options)
        start = common_start(asked, whole)
        found = self.reply(self._ids(start), self._ids(whole[len(start) :]), options).message
        if [call["function"]["name"] for call in found.get("tool_calls", ())] != ["f"]:
            raise UserValueError(
                "the tokenizer's response_template finds no call in the chat template's own "
                f"{whole[len(start) :]!r:.200}. {_ADVICE}"
            )
        self.answer([], [turn("tool", "a") | {"name": "f"}], options)

    def reply(self, before: list[int], ids: list[int], options: Options) -> Reply:
        """Parses a reply. `before` is the prompt or the answer that it follows."""
        (text,) = self._codec.continuations([before], [ids])
        if not self._parses:
            return Reply(turn("assistant", text))
        try:
            found = self._tokenizer.parse_response(ids, prefix=before, tools=options.get("tools"))
            calls = list(map(_checked_call, found.pop("tool_calls", None) or ()))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            return Reply(turn("assistant", text), str(error).partition("\n")[0])
        content = found.get("content") or ""
        if isinstance(content, str) and ids[-1] in self._codec.eos:
            content = content.removesuffix(self._codec.shown(ids[-1:]))
        message = {"role": "assistant", **found, "content": content}
        return Reply(message | ({"tool_calls": calls} if calls else {}))

    def answer(self, reply: list[int], messages: Sequence[Turn], options: Options) -> list[int]:
        """The tokens between a reply and the next one, with `messages` in them."""
        if not (template := self._codec.template):
            return self._ids_within("".join(one["content"] for one in messages))
        text = self._after_stand_in(template, messages, options)
        found = [(text.index(name), name) for name in template.terminators if name in text]
        if not found:
            return self._ids_within(text)
        at, ending = min(found)
        if ending == template.stop_string:  # Plain text, which the reply may or may not have.
            has_ended = ending in self._codec.shown(reply)
            return self._ids_within(text[at + len(ending) :] if has_ended else text[at:])
        # A reply that ended at a stop string still lacks the template's ending.
        has_ended = bool(reply) and reply[-1] in self._codec.eos
        ids = self._ids_within(text[at:])
        return ids[1:] if has_ended else ids

    def _after_stand_in(
        self, template: ChatTemplate, messages: Sequence[Turn], options: Options
    ) -> str:
        brief = without_listings(options)
        answers = [
            {"tool_call_id": f"call{at:05}"} | one if one["role"] == "tool" else one
            for at, one in enumerate(messages)
        ]
        results = list(itertools.takewhile(lambda one: one["role"] == "tool", answers))
        results = results if self._parses else []
        if len(results) > 1:  # A template that takes only one call gets the first, below.
            with contextlib.suppress(UserValueError):
                return self._after(template, _stand_in(results), answers, brief)
        return self._after(template, _stand_in(results[:1]), answers, brief)

    def _after(
        self, template: ChatTemplate, stand_in: Turn, answers: Sequence[Turn], options: Options
    ) -> str:
        turns = [ASKED, stand_in, *answers]
        for at, key in self._codec.fields.left_out(turns, options) if self._strict else ():
            if at >= 2:
                raise UserValueError(
                    f"the chat template leaves out the {key} of a {turns[at]['role']}'s turn after "
                    "a reply. Answer in another role, use another model, or turn strict off"
                )
        _, mark, text = template.render(turns, options, asks=True).partition(MARK)
        if not mark:
            raise UserValueError(
                "the chat template leaves out a reply once it is answered, so an episode cannot go "
                "on from its own tokens"
            )
        return text

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _ids_within(self, text: str) -> list[int]:
        """Tokenises a text that follows another. At a start, a tokenizer may add a space."""
        alone = self._ids(text)
        if self._codec.within_text(alone) == text:
            return alone
        first, both = self._ids("\n"), self._ids(f"\n{text}")
        return both[len(first) :] if both[: len(first)] == first else alone


def _stand_in(results: Sequence[Turn]) -> Turn:
    """A reply with a mark near its end, and with a call for each result.

    Some templates name a result's tool, and take that name from its call.
    """
    calls = []
    for at, result in enumerate(results, 1):
        arguments = {"x": MARK if at == len(results) else "a"}
        (call,) = calling(arguments, result.get("name", "f"))["tool_calls"]
        calls.append(call | {"id": result["tool_call_id"]})
    return turn("assistant", "") | {"tool_calls": calls} if calls else turn("assistant", MARK)


def _checked_call(call: Any) -> dict[str, Any]:
    """A parsed call in the usual form, with a name and an object of arguments."""
    call = as_tool(call)
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("it must be an object with a name")
    given = function.get("arguments")
    if not isinstance(arguments := as_object(given), dict):
        raise ValueError("its arguments must be an object")
    return call | {"function": function | {"arguments": arguments}}
