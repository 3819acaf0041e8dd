"""Models small enough to build in a test. The stored run in tests/formats names this module."""

import json
import random

import numpy
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)

from rlhf_ext import ops
from rlhf_ext._runs._sharding import whole
from rlhf_ext.hf.sampling import _drawing
from rlhf_ext.train import PPOConfig, PPOTrainer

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
    usual = {
        "vocab_size": len(WORDS),
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.4,
        "bos_token_id": EOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **usual | options))


def goodness(prompts, responses):
    return [text.split().count("good") - text.split().count("bad") for text in responses]


def script_samples(monkeypatch, rows):
    """Makes the sampler draw `rows`: they take the place of its random numbers."""

    def uniforms(request, count, width, device):
        return torch.tensor([[*row, *[0] * width][:width] for row in rows], device=device).double()

    def sample_tokens(logits, numbers, temperature, **filters):
        logprobs = ops.token_logprobs(logits, numbers.long(), temperature=temperature)
        return numbers.long(), logprobs, logprobs

    monkeypatch.setattr(_drawing, "_uniforms", uniforms)
    monkeypatch.setattr(ops, "sample_tokens", sample_tokens)


def trainer_of(start=None, reward=goodness, **settings):
    return PPOTrainer(start or model(), tokenizer(), reward, PPOConfig(**settings))


def weights_of(trainer):
    return {
        name: whole(weight).detach().clone()
        for name, weight in trainer._models.adam.weights.items()
    }


def noisy(prompts, responses):
    """Draws from every global generator."""
    noise = random.random() + numpy.random.rand() + torch.rand(len(prompts))
    return noise + torch.tensor(goodness(prompts, responses))


def seed_all(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def classifier(labels, spread=0.3):
    config = model(spread).config
    config.id2label = dict(enumerate(labels))
    return GPT2ForSequenceClassification(config)


def save(folder, made=None):
    (made or model()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def flags(folder):
    """For `rlhf-ext train` on a toy model, which this puts in `folder`. All but --out."""
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    named = {
        "model": save(folder / "toy", model(0.2)),
        "prompts": folder / "prompts.txt",
        "reward": "tests.train.toys:goodness",
        "stop-strings": ".",
        "steps": 3,
        "batch-size": 6,
        "eval-episodes": 8,
        "max-response-tokens": 6,
        "learning-rate": 0.01,
    }
    return ["train", *(f"--{name}={value}" for name, value in named.items())]


def metrics_of(out):
    """Without the timings."""
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]
