"""Tokenises prompts with their completions, or a book, into examples to learn from."""

import array
import bisect
import dataclasses
import itertools
import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlhf_ext import hf
from rlhf_ext._data import PromptLike, place_of
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.text._codec import TextCodec
from rlhf_ext._lm.text._replies import Span
from rlhf_ext._settings import PromptFormat, setting

_NO_LIMIT = 2**31


class Example(NamedTuple):
    """A text's tokens, and the spans of those that are learned."""

    ids: Sequence[int]
    learned: list[Span]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExampleFormat(PromptFormat):
    """The model's input."""

    max_response_tokens: int | None = setting(  # type: ignore[assignment]
        None,
        "cut a longer completion to its first tokens: this many, and at most half the model's "
        "context (default: cut none, and refuse an example that does not fit)",
        ge=1,
    )

    def longest_completion(self, model: Any) -> int:
        """The most tokens that a completion keeps."""
        if not self.max_response_tokens:
            return _NO_LIMIT
        return min(self.max_response_tokens, (hf.context_of(model) or _NO_LIMIT) // 2)

    def codec(self, model: Any, tokenizer: Any) -> TextCodec:
        """The codec for examples in this format. A prompt that it cuts leaves a completion room."""
        both_are_cut = self.max_response_tokens and self.max_prompt_tokens
        room = self.longest_completion(model) if both_are_cut else 1
        format = dataclasses.replace(self, max_response_tokens=room)
        return TextCodec(model, tokenizer, format, sampled=False)


def completion_examples(
    pairs: Sequence[tuple[PromptLike, PromptLike]],
    model: Any,
    tokenizer: Any,
    settings: ExampleFormat,
) -> list[Example]:
    """Tokenises each prompt and its completion, with any earlier replies to learn, as one example.

    The prompt is cut and framed as it will be for the policy. A whole completion ends as the chat
    template ends a reply, or in EOS. Give conversations as `TextCodec.split_conversation` leaves
    them: one in which a reply to learn would lose its reasoning is refused.
    """
    context, longest = hf.context_of(model) or _NO_LIMIT, settings.longest_completion(model)
    text = settings.codec(model, tokenizer)
    prompts, replies = zip(*pairs, strict=True)
    text.check_seen_whole(prompts, replies, learning=True)
    examples, long_prompts, long = [], 0, 0
    for index, pair in enumerate(pairs):
        whole, spans, was_cut = text.with_replies(*pair)
        ids, spans = _tokenized(text, whole, spans)
        text.check_text_only(ids, pair[0])
        long_prompts, long = long_prompts + was_cut, long + (len(ids) > spans[-1][0] + longest)
        if len(ids := ids[: spans[-1][0] + longest]) > context:
            raise UserValueError(
                f"{place_of(pair[0], index)}: the example has {len(ids)} tokens, and the "
                f"model has {context} positions. Shorten it, or set max_prompt_tokens and "
                "max_response_tokens to have it cut"
            )
        examples.append(Example(array.array("i", ids), [(a, min(b, len(ids))) for a, b in spans]))
    for count, what in [
        (long_prompts, f"of {len(pairs)} prompts are too long, and are cut"),
        (long, f"of {len(pairs)} completions are cut to {longest} tokens"),
    ]:
        if count:
            warnings.warn(f"{count} {what}.", stacklevel=1)
    return examples


def _tokenized(text: TextCodec, whole: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
    """The ids, with an ending, and the spans in tokens. One that is partly in a span is learned."""
    ids = (encoded := text.tokenized(whole))["input_ids"]
    if encoded.encodings:
        # Tokens that the tokenizer adds have the offsets 0.
        offsets = zip(*encoded.encodings[0].offsets, strict=True)
        starts, ends = (list(itertools.accumulate(edges, max)) for edges in offsets)
        spans = [(bisect.bisect_right(ends, a), bisect.bisect_left(starts, b)) for a, b in spans]
    else:

        def before(at: int) -> int:
            return len(os.path.commonprefix([text.tokenized(whole[:at])["input_ids"], ids]))  # noqa: RUF071

        spans = [(before(a), before(b)) for a, b in spans]
    end = text.ending.token if text.ending else text.tokenizer.eos_token_id
    if end is not None and ids[-1] not in (text.eos if text.ending else [end]):
        ids.append(end)
    spans[-1] = spans[-1][0], len(ids)
    return ids, [(max(a, 1), b) for a, b in spans]


def book_examples(book: str, model: Any, tokenizer: Any, block_tokens: int) -> list[Example]:
    """Cuts a book into examples of consecutive tokens. Gives none if it has under two tokens."""
    size = min(block_tokens, hf.context_of(model) or _NO_LIMIT)
    ids = tokenizer(book, add_special_tokens=False, verbose=False)["input_ids"]
    # A block starts with BOS if a prompt does.
    bos = [i for i in tokenizer("")["input_ids"][:1] if i == tokenizer.bos_token_id]
    size -= len(bos)
    blocks = (bos + ids[start : start + size] for start in range(0, len(ids) - 1, size))
    return [Example(block, [(1, len(block))]) for block in blocks]
