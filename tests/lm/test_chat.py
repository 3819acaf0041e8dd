"""Conversations and completions as the model sees them."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from rlhf_ext._data import as_prompts, turn
from rlhf_ext._lm import TextCodec
from rlhf_ext._lm.supervised._examples import _tokenized
from rlhf_ext.train import PPOConfig
from tests.train import toys

TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
SPECIAL = ["<eos>", "<s>", "<end>", "<system>", "<user>", "<assistant>", "<think>"]


def text_of(template=TEMPLATE, **settings):
    """With a tokenizer that, as SentencePiece does, puts a space before a text."""
    vocabulary = {piece: i for i, piece in enumerate([*SPECIAL, "▁", "a", "b", "c", "\n", "▁b"])}
    pieces = Tokenizer(models.BPE(vocabulary, [("▁", "b")]))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    pieces.decoder = decoders.Metaspace(prepend_scheme="first")
    pieces.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    pieces.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces, bos_token="<s>", eos_token="<eos>")
    tokenizer.chat_template = template
    return TextCodec(toys.model(), tokenizer, PPOConfig(**settings))


def spelled(text, ids):
    return "".join(text.tokenizer.convert_ids_to_tokens(ids))


def seen(text, prompt):
    return spelled(text, text.encode(*as_prompts([prompt]))[0])


def example_of(text, prompt, reply):
    ids, spans = _tokenized(text, *text.with_replies(prompt, reply)[:2])
    return spelled(text, ids), [spelled(text, ids[a:b]) for a, b in spans]


def test_the_system_prompt_is_for_rows_that_have_none():
    text, rest = text_of(system_prompt="c"), "<end>\n<user>a<end>\n<assistant>"
    assert seen(text, "a") == f"<s><system>c{rest}"
    assert seen(text, [turn("system", "b"), turn("user", "a")]) == f"<s><system>b{rest}"


def test_a_long_conversation_loses_its_oldest_turns_and_not_the_systems():
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    turns = list(map(turn, roles, ["cccccccc", "aaaa", "aaaa", "a", "c", "a"]))
    assert seen(text_of(max_prompt_tokens=7), turns) == (
        "<s><system>cccccccc<end>\n<user>a<end>\n<assistant>c<end>\n<user>a<end>\n<assistant>"
    )


def test_a_prompt_that_is_in_the_template_already():
    prompt = "<s><user>a<end>\n<assistant>"
    text_of().check([prompt, "a"])
    assert seen(text_of(), prompt) == seen(text_of(), prompt[3:]) == prompt
    assert example_of(text_of(), prompt, "b") == (prompt + "b<end>", ["b<end>"])
    with pytest.raises(ValueError, match=r"prompt 0 .* in the chat template already, so nothing"):
        text_of(system_prompt="c").check([prompt])
    with pytest.raises(ValueError, match=r"prompt 0 .* partly in the chat template"):
        text_of().check(["<user>a"])
    assert seen(text_of(chat_template=False), prompt) == prompt


def test_a_template_that_skips_or_refuses_the_systems_turn():
    skips = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(ValueError, match="leaves out the system's turn"):
        text_of(skips, system_prompt="c").check(["a"])
    text_of(skips, system_prompt="c", strict=False).check(["a"])
    refuses = "{{ raise_exception('no system') if messages[0].role == 'system' }}" + TEMPLATE
    with pytest.raises(ValueError, match="refuses the turns system, user: no system"):
        text_of(refuses).check(as_prompts(["a", {"system": "c", "prompt": "a"}]))


@pytest.mark.parametrize(
    ("template", "prompt", "learned"),
    [(None, "a\n", "b<eos>"), (None, "a", "▁b<eos>"), (TEMPLATE, "a", "b<end>")],
)
def test_a_completion_has_the_tokens_of_the_whole_text(template, prompt, learned):
    text = text_of(template)
    assert example_of(text, prompt, "b") == (seen(text, prompt) + learned, [learned])


def test_with_no_template_every_reply_is_learned_in_one_example():
    turns = [turn("user", "a"), turn("assistant", "b") | {"weight": 1}, turn("user", "c")]
    text = TextCodec(toys.model(), toys.tokenizer(), PPOConfig())
    whole, spans, _ = text.with_replies(as_prompts([turns])[0], "cat")
    assert whole == "user: a\n\nassistant: b\n\nuser: c\n\nassistant: cat"
    assert [whole[a:b] for a, b in spans] == [" b", " cat"]


def test_a_response_ends_as_the_template_does_and_keeps_other_special_tokens():
    text = text_of()
    think, a, end, eos = text.tokenizer.convert_tokens_to_ids(["<think>", "a", "<end>", "<eos>"])
    assert text.eos == {end, eos}
    assert text.decode([[think, a, end]]) == ["<think>a"]
