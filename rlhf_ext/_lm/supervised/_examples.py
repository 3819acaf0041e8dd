"""Tokenises prompts with their completions, or a book, into examples to learn from."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from rlhf_ext._data import place_of
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.text._codec import TextCodec, context_of
from rlhf_ext._settings import PromptFormat, setting

Example = tuple[list[int], int]  # The tokens, and how many of the first are given, not learned.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExampleFormat(PromptFormat):
    """The model's input."""

    max_response_tokens: int | None = setting(  # type: ignore[assignment]
        None,
        "cut a longer completion to its first tokens: this many, and at most half the model's "
        "context (default: cut none, and refuse an example that does not fit)",
        ge=1,
    )


def completion_examples(
    pairs: Sequence[tuple[str, str]], model: Any, tokenizer: Any, settings: ExampleFormat
) -> list[Example]:
    """Tokenises each prompt and its completion into a training example.

    The prompt is cut and framed as it will be for the policy. A whole completion ends as the chat
    template ends a reply, or in EOS.
    """
    context, limit = context_of(model) or 2**31, settings.max_response_tokens
    longest = min(limit, context // 2) if limit else 2**31
    room = longest if limit and settings.max_prompt_tokens else 1
    text = TextCodec(
        model, tokenizer, dataclasses.replace(settings, max_response_tokens=room), False
    )
    text.check([prompt for prompt, _ in pairs])
    whole = [text.encode_with(*pair) for pair in pairs]
    examples = [(ids[: given + longest], given) for ids, given in whole]
    for index, (ids, _) in enumerate(examples):
        if len(ids) > context:
            raise UserValueError(
                f"{place_of(pairs[index][0], index)}: the example has {len(ids)} tokens, and the "
                f"model has {context} positions. Shorten it, or set max_prompt_tokens and "
                "max_response_tokens to have it cut"
            )
    long = sum(len(ids) > given + longest for ids, given in whole)
    if text.ending:  # So that `generate` stops where the model is taught to.
        others = sorted(text.eos - {text.ending.token})
        declared = model.generation_config.eos_token_id
        if text.ending.token not in (declared if isinstance(declared, list) else [declared]):
            model.generation_config.eos_token_id = [text.ending.token, *others]
    if long:
        warnings.warn(
            f"{long} of {len(pairs)} completions are cut to {longest} tokens.", stacklevel=1
        )
    return examples


def book_examples(book: str, model: Any, tokenizer: Any, block_tokens: int) -> list[Example]:
    """Cuts a book into examples of consecutive tokens. Gives none if it has under two tokens."""
    size = min(block_tokens, context_of(model) or 2**31)
    ids = tokenizer(book, add_special_tokens=False, verbose=False)["input_ids"]
    # A block starts with BOS if a prompt does.
    bos = [i for i in tokenizer("")["input_ids"][:1] if i == tokenizer.bos_token_id]
    size -= len(bos)
    return [(bos + ids[start : start + size], 1) for start in range(0, len(ids) - 1, size)]
