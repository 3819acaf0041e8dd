"""A chat model whose replies are scripted, and toy tools and environments."""

import random

import torch

from examples import calculator
from rlhf_ext import ops
from rlhf_ext.hf.sampling import _drawing
from rlhf_ext.train import PPOConfig, PPOTrainer
from tests.lm.templates import tokenizer_of
from tests.train import toys

END = "<|im_end|>"


def tokenizer(template=calculator.CHAT_TEMPLATE, parses=calculator.RESPONSE_TEMPLATE):
    """A token for each byte and tag."""
    made = tokenizer_of(template)
    made.chat_template, made.response_template = template, parses
    return made


def script_replies(monkeypatch, words, episodes):
    """Makes row i of every batch write the texts `episodes[i]`, one after the other."""
    queues = []

    def uniforms(request, rows, width, device):
        texts = ["".join(episodes[row % len(episodes)]) for row in range(rows)]
        queues[:] = map(iter, words(texts, add_special_tokens=False)["input_ids"])
        return torch.arange(rows, device=device).double()[:, None].repeat(1, width)

    def sample_tokens(logits, rows, temperature, **filters):
        tokens = rows.new_tensor([next(queues[int(row)], 0) for row in rows], dtype=torch.long)
        logprobs = ops.token_logprobs(logits, tokens, temperature=temperature)
        return tokens, logprobs, logprobs

    monkeypatch.setattr(_drawing, "_uniforms", uniforms)
    monkeypatch.setattr(ops, "sample_tokens", sample_tokens)


def length(completion_ids):
    return [len(ids) for ids in completion_ids]


def trainer_of(words, reward=length, tools=None, environment=None, **settings):
    model = toys.of_family("llama", vocab_size=len(words), eos_token_id=words.eos_token_id)
    config = PPOConfig(**{"max_response_tokens": 400} | settings)
    return PPOTrainer(model, words, reward, config, tools=tools, environment_factory=environment)


def call(name="multiply", arguments='{"a": 6, "b": 7}'):
    return f"CALL {name} {arguments}{END}"


class Echo:
    """For `toys.model`: it names a word twice, and pays for each reply that has that word."""

    def reset(self, **row):
        self.wanted, self.score, self.turns = None, 0, 0
        return " " + random.choice(["the", "a"])

    def step(self, messages):
        self.score += self.wanted in messages[-1]["content"].split()
        self.wanted, self.turns = random.choice(["cat", "dog"]), self.turns + 1
        return [{"role": "user", "content": self.wanted}] if self.turns < 3 else None

    def get_reward(self):
        return self.score
