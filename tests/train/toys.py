"""Models small enough to build in a test, with no download."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)

WORDS = ["<eos>", ".", "good", "bad", "the", "a", "cat", "dog"]
EOS, STOP, GOOD, BAD, THE, A, CAT, DOG = range(len(WORDS))
PROMPTS = ["the cat", "a dog", "the bad bad dog", "cat"]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<eos>")


def model(spread=0.02):
    """With heavy dropout, which the trainer must turn off."""
    config = GPT2Config(
        vocab_size=len(WORDS),
        n_positions=48,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=EOS,
        eos_token_id=EOS,
        resid_pdrop=0.5,
        initializer_range=spread,
    )
    return GPT2LMHeadModel(config)


def of_family(family, **options):
    config = AutoConfig.for_model(
        family,
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.4,
        bos_token_id=EOS,
        eos_token_id=EOS,
        pad_token_id=None,
        **options,
    )
    return AutoModelForCausalLM.from_config(config)


def goodness(prompts, responses):
    return [text.split().count("good") - text.split().count("bad") for text in responses]


def script_samples(monkeypatch, rows):
    """Makes the sampler draw `rows`, one column at a time."""
    columns = iter(torch.tensor(rows).T)
    monkeypatch.setattr(torch, "multinomial", lambda *_, **__: next(columns).unsqueeze(-1))
