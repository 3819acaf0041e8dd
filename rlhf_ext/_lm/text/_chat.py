"""What a tokenizer's chat template makes of a conversation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rlhf_ext._data import Turn, turn
from rlhf_ext._errors import UserValueError
from rlhf_ext._settings import PromptFormat

_MARK = "Xq7"  # Stands for a turn's content, to find what the template writes around it.


def uses_chat(tokenizer: Any, config: PromptFormat) -> bool:
    """Whether prompts are put in the tokenizer's chat template."""
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if config.chat_template and not has_template:
        raise UserValueError("chat_template must be off, as the tokenizer has no template")
    return has_template and config.chat_template is not False


def rendered(tokenizer: Any, turns: Sequence[Turn]) -> str:
    """A conversation in the template. Unless it ends with a reply, the start of one is added."""
    from jinja2 import TemplateError

    asks = turns[-1]["role"] != "assistant"
    try:
        return tokenizer.apply_chat_template(
            list(turns), tokenize=False, add_generation_prompt=asks
        )
    except TemplateError as error:
        roles = ", ".join(one["role"] for one in turns)
        raise UserValueError(f"the chat template refuses the turns {roles}: {error}") from error


def reply_opening(tokenizer: Any) -> str:
    """What the template writes between the user's text and the reply."""
    return rendered(tokenizer, [turn("user", _MARK)]).rpartition(_MARK)[2].strip()


def keeps_system(tokenizer: Any) -> bool:
    """Whether the template writes the system's turn. Some skip it without an error."""
    return _MARK in rendered(tokenizer, [turn("system", _MARK), turn("user", "a")])


class Ending(NamedTuple):
    """How a template ends a reply."""

    token: int
    text: str  # All that it writes after the reply, up to and including that token.
    trailer: str  # What it writes after that token, which a model never has to.


def reply_ending(tokenizer: Any) -> Ending | None:
    """Finds the first special token after a reply. Returns None if the template writes none."""
    whole = rendered(tokenizer, [turn("user", "a"), turn("assistant", _MARK)])
    after = whole.partition(_MARK)[2]
    for token in tokenizer(after, add_special_tokens=False)["input_ids"]:
        added = tokenizer.added_tokens_decoder.get(token)
        if added and added.special and token != tokenizer.unk_token_id:
            before, name, trailer = after.partition(added.content)
            return Ending(token, before + name, trailer)
    return None
