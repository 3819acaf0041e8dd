"""Input past a limit is refused in one line."""

import gzip
from pathlib import Path

import pytest
import torch

from rlhf_ext._data import _prose, _reading
from rlhf_ext.feedback._evaluation import _summaries
from rlhf_ext.train import PPOTrainer

NESTED = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("flag", "name", "content"),
    [
        ("--prompts", "p.jsonl", '{"prompt": %s}'),
        ("--prompts", "p.json", "%s"),
        ("--config", "c.toml", "stop_strings = %s"),
    ],
)
def test_nesting(train, capsys, flag, name, content):
    Path(name).write_text(content % NESTED)
    assert train(f"{flag}={name}") == 1
    assert name in capsys.readouterr().err


def test_a_small_file_that_unpacks_to_a_huge_one(train, capsys, monkeypatch):
    monkeypatch.setattr(_reading, "_ANY_PACKING_UP_TO", 1 << 20)
    Path("p.txt.gz").write_bytes(gzip.compress(b"a" * (1 << 20)) * 4096)
    assert train("--prompts=p.txt.gz") == 1
    assert "p.txt.gz unpacks to over 250 times its size" in capsys.readouterr().err


def test_a_sentences_end_is_sought_only_from_the_first_of_many_dots():
    assert _prose._END.match("a... B", 2) is None
    assert _prose.sentences("a" + "." * 20_000 + " B") == ["a" + "." * 20_000, "B"]


@pytest.mark.parametrize(
    "flag",
    [
        "--batch-size=1000000000",
        "--eval-episodes=1000000000",
        "--lora-rank=1000000000",
        "--penalty=1e300",
        "--beta=1e300",
        "--temperature=1e300",
        "--temperature=1e-300",
        "--entropy-weight=1e300",
    ],
)
def test_a_number_far_too_large(train, capsys, flag):
    assert train(flag) == 1
    assert flag[2:].partition("=")[0].replace("-", "_") + " must be" in capsys.readouterr().err


@pytest.mark.parametrize(
    "greed", [lambda: torch.empty(2**60, dtype=torch.int8), lambda: bytes(2**60)]
)
def test_memory_that_runs_out_on_a_cpu(train, capsys, monkeypatch, greed):
    monkeypatch.setattr(PPOTrainer, "update", lambda *_: greed())
    assert train() == 1
    assert "out of memory: lower --micro-batch-size" in capsys.readouterr().err


@pytest.mark.parametrize(
    "texts", [("кот спит", "кот ест"), ("猫睡", "猫吃"), ("cats sat", "cat ran")]
)
def test_rouge_reads_any_script(texts):
    assert _summaries.rouge(texts[:1], texts[1:])["rouge1"] == 50
