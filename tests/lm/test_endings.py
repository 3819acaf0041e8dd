"""Where a response ends, and the text that a reward gets for it."""

import string

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rlhf_ext._lm import TextCodec, stop_rule
from rlhf_ext.train import PPOConfig, PPOTrainer
from tests.lm.templates import TEMPLATES, tokenizer_of
from tests.train import toys


def byte_fallback_tokenizer():
    """As Llama's: what has no token of its own, such as a newline, is spelled in bytes."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "User", *string.ascii_lowercase, ":"]
    vocabulary = {name: at for at, name in enumerate(names)}
    inner = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    tokenizer.add_tokens(["User"])
    return tokenizer


@pytest.fixture
def model():
    return toys.of_family("llama", vocab_size=300, max_position_embeddings=128, eos_token_id=None)


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def rewarded(monkeypatch, model, tokenizer, prompt, text, **settings):
    """What the reward gets when the model would write `text`."""
    ids, seen = ids_of(tokenizer, text), []
    toys.script_samples(monkeypatch, [ids])
    config = PPOConfig(max_response_tokens=len(ids), **settings)
    trainer = PPOTrainer(model, tokenizer, lambda _, texts: seen.extend(texts) or [0], config)
    trainer.rollout([prompt])
    return seen[0]


@pytest.mark.filterwarnings("ignore:Most responses go on after EOS")
@pytest.mark.parametrize(("family", "end"), [("qwen3", "<|end|>"), (None, "</s>")])
@pytest.mark.parametrize(("text", "kept"), [("A|B|", "A|B"), ("A|B", "A|B"), ("||", "|")])
def test_only_the_token_that_ends_a_response_is_left_out(
    monkeypatch, model, family, end, text, kept
):
    tokenizer, text = tokenizer_of(TEMPLATES.get(family, "")), text.replace("|", end)
    found = rewarded(monkeypatch, model, tokenizer, "a</s>", text, stop_at_eos=False)
    assert found == kept.replace("|", end)


def test_a_stop_string_after_an_emoji_ends_the_response(monkeypatch, model):
    tokenizer, text = byte_fallback_tokenizer(), "ok🙂🙂\nUser:more"
    found = rewarded(monkeypatch, model, tokenizer, "a", text, stop_strings=("\nUser:",))
    assert found == "ok🙂🙂\nUser:"


@pytest.mark.parametrize("stop", ["\nUser:", "\n\n", "。", "🙂\n"])
@pytest.mark.parametrize("before", ["é", "漢字", "🙃", "🙃é🙃"])
def test_a_stop_string_after_any_run_of_bytes(model, before, stop):
    tokenizer, config = byte_fallback_tokenizer(), PPOConfig(stop_strings=(stop, "abcde"))
    rule = stop_rule(TextCodec(model, tokenizer, config), config)
    found = rule.length(ids_of(tokenizer, f"a{before}{stop}🙃b"))
    assert found == len(ids_of(tokenizer, f"a{before}{stop}"))


def test_an_emoji_does_not_revive_a_stop_string_that_came_too_early(model):
    tokenizer = byte_fallback_tokenizer()
    config = PPOConfig(stop_strings=("\n\n", "abcdefgh"), stop_from=3)
    rule = stop_rule(TextCodec(model, tokenizer, config), config)
    assert rule.length(ids_of(tokenizer, "a\n\n🙂b")) is None


def test_a_response_that_starts_with_bytes_after_a_prompt_that_ends_with_them(monkeypatch, model):
    assert rewarded(monkeypatch, model, byte_fallback_tokenizer(), "a🙂\n", "\né") == "\né"
