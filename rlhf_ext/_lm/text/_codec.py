"""Converts between the user's strings and the model's tokens."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rlhf_ext import hf
from rlhf_ext._data import (
    Prompt,
    PromptLike,
    Turn,
    fields_of,
    options_of,
    place_of,
    text_of,
    transcript,
    turn,
    turns_of,
)
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.text._calls import as_object, with_arguments
from rlhf_ext._lm.text._chat import ChatTemplate, Options, uses_chat
from rlhf_ext._lm.text._marks import FieldCheck, has_reasoning
from rlhf_ext._lm.text._reasoning import learning_only, reply_groups
from rlhf_ext._lm.text._replies import Span, is_learned, plain_replies, templated_replies
from rlhf_ext._settings import PromptFormat

_CHECKED_AT_ONCE = 1024
_CONTEXT_TOKENS = 4
_MEDIA = ("image", "video", "audio")
_TURN_TOKENS = 16  # More than a chat template adds to a turn, beyond what it adds to the first.


def cut(tokenizer: Any, text: str, limit: int, keep: str) -> str:
    """Cuts `text` to `limit` tokens, keeping its "end", its "start" or its first whole "lines"."""
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) <= limit:
        return text
    kept = ids[-limit:] if keep == "end" else ids[:limit]
    # A cut may fall between the bytes of a character.
    text = tokenizer.decode(kept, clean_up_tokenization_spaces=False).strip("\ufffd")
    return (text.rpartition("\n")[0].rstrip() or text) if keep == "lines" else text


@contextlib.contextmanager
def _at(prompt: PromptLike, index: int | None = None) -> Iterator[None]:
    """Adds the prompt's place to an error of the template's."""
    try:
        yield
    except UserValueError as error:
        raise UserValueError(f"{place_of(prompt, index)}: {error}") from error


class TextCodec:
    """Turns prompts into the model's input, and its tokens back into responses."""

    def __init__(
        self, model: Any, tokenizer: Any, config: PromptFormat, sampled: bool = True
    ) -> None:
        """`sampled` says that responses will be drawn a token at a time."""
        self.tokenizer, self._config = tokenizer, config
        self._tokens_text = hf.TokenText(tokenizer)
        self.shown, self.within_text = self._tokens_text.shown, self._tokens_text.within_text
        self.chat = uses_chat(tokenizer, config)
        self.template = ChatTemplate(tokenizer) if self.chat else None
        self.ending = self.template and self.template.ending
        self._usual_options = config.chat_template_kwargs or {}
        self.fields = FieldCheck(self._text, str(tokenizer.chat_template) if self.chat else "")
        declared = model.generation_config.eos_token_id
        eos = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
        eos += self.template.endings if self.template else []
        self.eos: set[int] = {token for token in eos if token is not None}
        # The text part of a vision model has left these to its tokenizer.
        named = {getattr(tokenizer, f"{kind}_token_id", None): kind for kind in _MEDIA}
        self._media = {token: kind for token, kind in named.items() if token is not None}
        self._media |= hf.media_tokens(model.config)
        self._longest, self._room = config.max_prompt_tokens, hf.context_of(model)
        self._context = f"the model's {self._room} positions"
        # Across the switch, the sampler and the trainer would see different models.
        switch = hf.rope_switch(model.config.get_text_config())
        if sampled and switch and switch != self._room:
            self._room, self._context = switch, f"the {switch} positions before LongRoPE's switch"
        if self._room is not None:
            self._room -= config.max_response_tokens
            if (free := self._room - len(self._blank())) < 1:
                raise UserValueError(
                    f"max_response_tokens must leave room for a prompt in {self._context}, "
                    f"got {config.max_response_tokens}"
                )
            self._longest = self._longest and min(self._longest, free)

    def _tokens(self, text: str) -> list[int]:
        return self.tokenized(text)["input_ids"]

    def tokenized(self, text: str) -> Any:
        # A template writes its own special tokens, and so may a text that was taken from one.
        has_bos = text.startswith(self.tokenizer.bos_token or ())
        options = {"add_special_tokens": not (self.chat or has_bos), "verbose": False}
        return self.tokenizer(text, **options)

    def _rows(self, turns: Sequence[Turn]) -> list[list[int]]:
        texts = [one["content"] for one in turns]
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def options(self, prompt: PromptLike) -> Options:
        """The keywords that the chat template gets with this prompt."""
        return {**self._usual_options, **options_of(prompt)}

    def _split(self, prompt: PromptLike) -> tuple[list[Turn], list[Turn]]:
        """A prompt's turns: the system's, if there is one, and the others."""
        turns, usual = turns_of(prompt), self._config.system_prompt
        if turns[0]["role"] in ("system", "developer"):
            return turns[:1], turns[1:]
        return [turn("system", usual)] if usual else [], turns

    def _framed(self, earlier: list[Turn], last: Turn, content: str) -> list[Turn]:
        text = self._config.prompt_prefix + content + self._config.prompt_suffix
        return [*earlier, last | {"content": text}]

    def _text(self, turns: Sequence[Turn], options: Options) -> str:
        if self.template:
            return self.template.render(turns, options)
        return transcript(with_arguments(turns, as_object)) + "\n\nassistant:" * (len(turns) > 1)

    def _blank(self) -> list[int]:
        """The tokens that an empty prompt would have."""
        system, (last,) = self._split("")
        return self._tokens(self._text(self._framed(system, last, ""), self._usual_options))

    def _tokens_of(self, turns: list[Turn], prompt: PromptLike) -> list[int]:
        with _at(prompt):
            ids = self._tokens(self._text(turns, self.options(prompt)))
        if not ids:
            raise UserValueError(f"a prompt has no tokens: {text_of(prompt)!r:.80}")
        self.check_text_only(ids, prompt)
        return ids

    def check_text_only(self, ids: Sequence[int], prompt: PromptLike) -> None:
        """Refuses a token that stands for an image or the like, as the model gets only text."""
        for token in sorted(self._media.keys() & ids) if self._media else ():
            raise UserValueError(
                f"{place_of(prompt)}: it holds the model's {self._media[token]} token, "
                f"{self.shown([token])}, but only text is supported"
            )

    def _uncut(self, prompt: PromptLike) -> list[Turn]:
        system, (*earlier, last) = self._split(prompt)
        return self._framed(system + earlier, last, last["content"])

    def _fitted(
        self, prompt: PromptLike, index: int | None = None
    ) -> tuple[list[Turn], list[int], bool]:
        """Cuts and frames a prompt. Returns its turns, its tokens and whether it was cut."""
        system, whole = self._split(prompt)
        if self._longest is None or (self.template and self.template.as_given(text_of(prompt))):
            turns = self._uncut(prompt)
            ids = self._tokens_of(turns, prompt)
            if self._room is not None and len(ids) > self._room:
                raise UserValueError(
                    f"{place_of(prompt, index)}: the prompt has {len(ids)} tokens, and "
                    f"{self._context} leave {self._room} beside the response. Shorten it, or set "
                    "max_prompt_tokens to have it cut"
                )
            return turns, ids, False
        starts = [at for at, one in enumerate(whole[:-1]) if at == 0 or one["role"] == "user"]
        lengths = list(map(len, self._rows(whole))) if starts else []
        last, limit = whole[-1], self._longest
        starts = [at for at in starts if sum(lengths[at:]) <= limit]
        while limit > 0:
            earlier = whole[starts.pop(0) : -1] if starts else []
            kept = cut(self.tokenizer, last["content"], limit, self._config.prompt_keep)
            turns = self._framed(system + earlier, last, kept)
            ids = self._tokens_of(turns, prompt)
            # Cut and framed, a text may come to a few more tokens than its parts did.
            if self._room is None or len(ids) <= self._room:
                return turns, ids, kept != last["content"] or len(earlier) < len(whole) - 1
            if not earlier:
                limit -= max(len(ids) - self._room - _CONTEXT_TOKENS, 1)
        raise UserValueError(
            f"a prompt does not fit in {self._room} tokens: {text_of(prompt)!r:.80}"
        )

    def encode(self, prompt: PromptLike) -> tuple[list[int], bool]:
        """Tokenises a prompt. Returns the model's input, and whether the prompt was cut.

        A long conversation loses its oldest turns first. The system's turn, the prefix, the suffix
        and the chat template are never cut.
        """
        return self._fitted(prompt)[1:]

    def with_replies(self, prompt: PromptLike, reply: PromptLike) -> tuple[str, list[Span], bool]:
        """The text of a prompt and its reply, the spans to learn, and whether it was cut."""
        turns, _, was_cut = (
            self._fitted(prompt) if self._longest else (self._uncut(prompt), 0, False)
        )
        turns = [*turns, turns_of(reply, "assistant")[0] | {"weight": 1}]
        if not self.template:
            return *plain_replies(with_arguments(turns, as_object)), was_cut
        with _at(prompt):
            return *templated_replies(self.template, turns, self.options(prompt)), was_cut

    def split_conversation(self, prompt: Prompt, reply: Prompt) -> list[tuple[Prompt, Prompt]]:
        """Splits a conversation so that each reply to learn keeps its reasoning in the template.

        Returns prompts with their replies, among which each reply has a weight once. Most
        conversations need no split, and come back as they are.
        """
        turns = [*prompt.turns, *reply.turns]
        earlier = [at for at, one in enumerate(turns[:-1]) if is_learned(one)]
        if not earlier or not any(map(has_reasoning, turns[:-1])):
            return [(prompt, reply)]
        handed = [*self._uncut(prompt), turns[-1]]
        added = len(handed) - len(turns)  # The system's turn, if it comes from the settings.

        @functools.cache
        def dropped(last: int) -> set[tuple[int, str]]:
            lost = self.fields.left_out(handed[: added + last + 1], self.options(prompt))
            return {(at - added, key) for at, key in lost if self.fields.is_reasoning(key)}

        with _at(prompt):
            groups = reply_groups([*earlier, len(turns) - 1], dropped)
        parts = (learning_only(turns, group) for group in groups)
        return [(replace(prompt, turns=part[:-1]), Prompt(part[-1:])) for part in parts]

    def check(self, prompts: Sequence[PromptLike]) -> None:
        """Checks all prompts up front, so that none fails only when its batch comes up.

        Warns of those that `max_prompt_tokens` cuts.
        """
        self.check_seen_whole(prompts)
        long, shapes = 0, dict[tuple[str, ...], tuple[int, int]]()
        per_turn = len(self._blank()) + _TURN_TOKENS
        for start in range(0, len(prompts), _CHECKED_AT_ONCE):
            some = [self._split(prompt) for prompt in prompts[start : start + _CHECKED_AT_ONCE]]
            rows = iter(self._rows([one for own, rest in some for one in own + rest]))
            for index, (system, turns) in enumerate(some, start):
                own = [next(rows) for _ in system + turns]
                self.check_text_only(list(itertools.chain(*own)), prompts[index])
                fixed, length = (sum(map(len, x)) for x in (own[: len(system)], own[len(system) :]))
                if not fixed + length and not self._blank():
                    raise UserValueError(
                        f"prompt {index} has no tokens: {text_of(prompts[index])!r}"
                    )
                if self._longest is not None:
                    long += length > self._longest
                most = fixed + length + per_turn * len(system + turns)
                if fields_of(prompts[index]) or (
                    self._room and most > self._room and not self._longest
                ):
                    self._fitted(prompts[index], index)
                # Of the prompts with the same roles, the longest system's turn is the worst case.
                roles = tuple(one["role"] for one in system + turns)
                shapes[roles] = max(shapes.get(roles, (0, 0)), (fixed, index))
        for _, index in shapes.values():
            self.encode(prompts[index])
        if long:
            part = {"end": "last", "start": "first", "lines": "whole lines in the first"}
            warnings.warn(
                f"{long} of {len(prompts)} prompts are too long, and are cut to their "
                f"{part[self._config.prompt_keep]} {self._longest} tokens.",
                stacklevel=3,
            )

    def check_seen_whole(
        self,
        prompts: Sequence[PromptLike],
        replies: Sequence[PromptLike] = (),
        *,
        learning: bool = False,
    ) -> None:
        """If `strict`, refuses a prompt, or with it its reply, that the model would not see whole.

        A template may leave out the reasoning of earlier replies. If `learning`, it may do so only
        for those that have no weight.
        """
        for index, prompt in enumerate(prompts if self._config.strict else ()):
            turns = self._uncut(prompt)
            turns += turns_of(replies[index], "assistant") if replies else []
            earlier = {at for at, one in enumerate(turns[:-1]) if one["role"] == "assistant"}
            context = {at for at in earlier if not (learning and is_learned(turns[at]))}
            with _at(prompt, index):
                lost = [
                    (at, key)
                    for at, key in self.fields.left_out(turns, self.options(prompt))
                    if not (at in context and self.fields.is_reasoning(key))
                ]
                if fault := self._fault(prompt, turns, lost):
                    raise UserValueError(f"{fault}, or turn strict off")

    def _fault(
        self, prompt: PromptLike, turns: list[Turn], lost: list[tuple[int, str]]
    ) -> str | None:
        if isinstance(prompt, Prompt) and prompt.unread:
            advice = "Move it into the prompt, name it with --prompt-column"
            return f"the model would not see the column {prompt.unread[0]}. {advice}"
        if lost:
            at, key = lost[0]
            whose = f"the {turns[at]['role']}'s turn"
            what = key if at < 0 else whose if key == "content" else f"{key} in {whose}"
            how = "the chat template leaves out" if self.chat else "with no chat template, it loses"
            return f"{how} {what}. Move it into the text of another turn, use another model"
        texts = "\n".join(one["content"] for one in turns_of(prompt))
        if self.template and self.template.looks_applied(texts):
            if not self.template.as_given(text_of(prompt)):
                return "it seems to be partly in the chat template already. Give its messages"
            if self._uncut(prompt) != [turn("user", text_of(prompt))] or self.options(prompt):
                return (
                    "it is in the chat template already, so nothing can be added. Give its messages"
                )
        return None

    def decode(self, rows: list[list[int]]) -> list[str]:
        """Decodes responses. A special token that ends one is left out, and no other token is."""
        added = self.tokenizer.added_tokens_decoder
        hidden = {token for token in self.eos if token in added and added[token].special}
        return [self.shown(row[:-1] if row and row[-1] in hidden else row) for row in rows]

    def continuations(self, prompts: Sequence[list[int]], rows: list[list[int]]) -> list[str]:
        """Decodes the text that each row adds to its prompt.

        Decoded alone, a row may lose its first space.
        """
        alone = self.decode(rows)
        if self.template:  # Its ending is no part of a response, also where that is plain text.
            return [text.removesuffix(self.template.stop_string or "") for text in alone]
        ends = [self._tokens_text.from_a_character(prompt[-_CONTEXT_TOKENS:]) for prompt in prompts]
        joined = self.decode([end + row for end, row in zip(ends, rows, strict=True)])
        parts = zip(map(self.shown, ends), joined, alone, strict=True)
        return [both[len(end) :] if both.startswith(end) else own for end, both, own in parts]
