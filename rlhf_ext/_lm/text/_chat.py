"""What a tokenizer's chat template makes of a conversation."""

import functools
import inspect
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlhf_ext._data import Turn, turn
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.text._calls import as_object, as_text, with_arguments
from rlhf_ext._settings import PromptFormat

MARK = "Xq7"  # Stands for a turn's content, to find what the template writes around it.
CALL_ID = "call00001"  # Mistral's template wants nine letters or digits.
Options = Mapping[str, Any]
ASKED, _REPLY = turn("user", "a"), turn("assistant", MARK)
_ARGUMENTS = {"x": MARK}


def calling(arguments: Any, name: str = "f") -> Turn:
    """A turn in which the assistant calls a tool."""
    function = {"name": name, "arguments": arguments}
    call = {"id": CALL_ID, "type": "function", "function": function}
    return turn("assistant", "") | {"tool_calls": [call]}


def uses_chat(tokenizer: Any, config: PromptFormat) -> bool:
    """Whether prompts are put in the tokenizer's chat template."""
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if config.chat_template and not has_template:
        raise UserValueError("chat_template must be off, as the tokenizer has no template")
    return has_template and config.chat_template is not False


def without_listings(options: Options) -> Options:
    """A template's options without the tools and documents, for a rendering of a few turns."""
    return {key: value for key, value in options.items() if key not in ("tools", "documents")}


def common_start(*texts: str) -> str:
    """The texts' common prefix, less any tag that it ends inside."""
    return re.sub(r"<[^<>]*$", "", os.path.commonprefix(texts))  # noqa: RUF071


class Ending(NamedTuple):
    """How a template ends a reply."""

    token: int
    text: str  # All that it writes after the reply, up to and including that token.


class ChatTemplate:
    """A tokenizer's template, and what rendering a few short conversations shows of it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "messages"} - {"tools", "documents", "kwargs"}

    def render(self, turns: Sequence[Turn], options: Options, asks: bool = False) -> str:
        """The conversation's text. If it `asks`, or ends with no reply, a reply is started."""
        from jinja2 import TemplateError

        if reserved := self._reserved & set(options):
            raise UserValueError(f"chat_template_kwargs must not set {min(reserved)}")
        if len(turns) <= 2 and (own := self.as_given(turns[0]["content"])):
            return own + "".join(one["content"] + self.after_reply for one in turns[1:])
        turns = with_arguments(turns, self._arguments)
        try:
            return self._applied(turns, options, asks)
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(one["role"] for one in turns)
            tools = " or the tools" if "tools" in options else ""
            raise UserValueError(
                f"the chat template refuses the turns {roles:.200}{tools}: {error}"
            ) from error

    def _applied(self, turns: Sequence[Turn], options: Options, asks: bool = False) -> str:
        asks = asks or turns[-1]["role"] != "assistant"
        return self.tokenizer.apply_chat_template(
            list(turns), tokenize=False, add_generation_prompt=asks, **options
        )

    def _around(self, *turns: Turn) -> list[str]:
        """The text between the marks of these turns. Blank if the template refuses them."""
        from jinja2 import TemplateError

        try:
            parts = self._applied(turns, {}).split(MARK)
        except (TemplateError, TypeError, ValueError):
            parts = []
        return parts if parts[1:] else ["", ""]

    def _arguments(self, given: Any) -> Any:
        """A call's arguments in the form that the template takes."""
        if self._needs_text:
            return as_text(given)
        if isinstance(found := as_object(given), str) and not self._takes_text:
            raise UserValueError(
                f"the chat template needs a call's arguments to be a JSON object, got {given!r:.60}"
            )
        return found

    def _written_call(self, arguments: Any) -> str:
        """The text of a conversation with such a call. Blank if the template refuses it."""
        return MARK.join(self._around(ASKED, calling(arguments))).removeprefix(MARK)

    @functools.cached_property
    def _takes_text(self) -> bool:
        """Whether arguments that are text are written as they are, and not quoted."""
        return as_text(_ARGUMENTS) in self._written_call(as_text(_ARGUMENTS))

    @functools.cached_property
    def _needs_text(self) -> bool:
        """Whether only text will do: an object is refused, left out, or printed as Python does."""
        written = self._written_call(_ARGUMENTS)
        return self._takes_text and (MARK not in written or repr(_ARGUMENTS) in written)

    @functools.cached_property
    def _frame(self) -> list[str]:
        return self._around(turn("user", MARK))

    @functools.cached_property
    def opening(self) -> str:
        """What is always written between the user's text and a reply."""
        replies = [_REPLY], [_REPLY, ASKED, _REPLY], [_REPLY | {"reasoning_content": "a"}]
        starts = (self._around(turn("user", MARK), *turns)[1] for turns in replies)
        return common_start(self._frame[-1], *filter(None, starts))

    @functools.cached_property
    def after_reply(self) -> str:
        """What is written after the last reply."""
        return self._around(ASKED, _REPLY)[-1]

    @functools.cached_property
    def before_user(self) -> str:
        """What is written between a reply and the user's next text."""
        return self._around(ASKED, _REPLY, turn("user", MARK))[1]

    @functools.cached_property
    def _heads(self) -> tuple[str, ...]:
        """What a text in the template may start with: BOS, or the first tag after it."""
        bos = self.tokenizer.bos_token or ""
        start = self._frame[0].removeprefix(bos).lstrip()
        tag = re.match(r"<[^<>]+>|\[[^\[\]]+\]", start)
        # A bare role, such as "user", needs the newline after it: any text may start with the word.
        words = start if start.strip().isalpha() else start.strip()
        return tuple(head for head in (bos, tag[0] if tag else words) if len(head) > 2)

    def looks_applied(self, text: str) -> bool:
        """Whether the text starts as the template does, or has its start of a reply."""
        opening = self.opening.strip()
        return text.startswith(self._heads) or (len(opening) > 3 and opening in text)

    def as_given(self, text: str) -> str | None:
        """The model's input, if the text is in the template already and asks for a reply."""
        if not text.startswith(self._heads):
            return None
        bos, asks = self.tokenizer.bos_token or "", self._frame[-1]
        text = bos * self._frame[0].startswith(bos) + text.removeprefix(bos)
        if asks.strip() and text.endswith(asks.rstrip()):  # A file's line has lost its newline.
            return text + asks[len(asks.rstrip()) :]
        return text if self.opening.strip() and self.opening.strip() in text else None

    def _special_tokens(self, text: str) -> list[tuple[int, str]]:
        added, ids = self._added, self.tokenizer(text, add_special_tokens=False)["input_ids"]
        found = [(i, added[i].content) for i in ids if i in added]
        return [(i, name) for i, name in found if i != self.tokenizer.unk_token_id and name.strip()]

    @functools.cached_property
    def _added(self) -> Mapping[int, Any]:
        return self.tokenizer.added_tokens_decoder

    @functools.cached_property
    def ending(self) -> Ending | None:
        """The token that ends the last reply: EOS if it ends every reply, or else the first."""
        always = self._special_tokens(common_start(self.after_reply, self.before_user))
        eos = [found for found in always if found[0] == self.tokenizer.eos_token_id]
        for token, name in eos + self._special_tokens(self.after_reply):
            return Ending(token, "".join(self.after_reply.partition(name)[:2]))
        return None

    @functools.cached_property
    def endings(self) -> dict[int, str]:
        """The tokens that end a turn of the assistant's: a reply, or a call of a tool."""
        call = ASKED, calling(self._arguments(_ARGUMENTS))
        after_call = self._around(*call)[-1]
        if not self.ending:  # The next turn's first token does it.
            before_result = self._around(*call, turn("tool", MARK))[1].removeprefix(after_call)
            return dict(
                x for s in (self.before_user, before_result) for x in self._special_tokens(s)[:1]
            )
        # What follows the ending of every reply, such as an EOS, does not end a call.
        after_call = after_call.removesuffix(self.after_reply.removeprefix(self.ending.text))
        name = self._added[self.ending.token].content
        return dict([(self.ending.token, name), *self._special_tokens(after_call)[-1:]])

    @functools.cached_property
    def stop_string(self) -> str | None:
        """The plain text that ends a reply, in a template that has no token for that."""
        text = self.after_reply if self.after_reply.strip() else self.before_user
        return None if self.endings else text.rstrip() or None

    @functools.cached_property
    def terminators(self) -> list[str]:
        """The texts that a turn of the assistant's may end with, anywhere in a conversation."""
        earlier = [name for _, name in self._special_tokens(self.before_user)[:1]]
        return [*self.endings.values(), *earlier, *filter(None, [self.stop_string])]
