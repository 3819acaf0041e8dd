import itertools
import math
import resource
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlhf_ext._cli import main
from rlhf_ext._lm.supervised import _examples, _trainer
from tests.feedback.helpers import summary_of, write_rows
from tests.launching import run_command
from tests.lm.templates import TEMPLATES, tokenizer_of
from tests.train import toys
from tests.train.toys import BAD, CAT, DOG, EOS, GOOD, STOP, THE

# Several starts have each length, or the model could tell the completion from the position alone.
STARTS = [start for n in range(4) for start in itertools.product(["the", "a"], repeat=n)]
ROWS = [
    {"prompt": " ".join([*start, animal]), "completion": word}
    for start in STARTS
    for animal, word in [("cat", "good good"), ("dog", "bad")]
]


@pytest.fixture
def sft(train):
    write_rows("d.jsonl", ROWS)
    usual = ["sft", "--data=d.jsonl", "--model=toy", "--out=tuned", "--learning-rate=0.01"]
    return lambda *flags: main([*usual, *flags])


def test_only_the_completion_and_its_end_are_learned():
    settings = _examples.ExampleFormat(prompt_suffix=" .", max_response_tokens=3)
    pairs = [("the cat", "good"), ("dog", "bad bad bad bad")]
    with pytest.warns(UserWarning, match="1 of 2 completions are cut to 3"):
        batch = _trainer._collate(
            _examples.completion_examples(pairs, toys.model(), toys.tokenizer(), settings)
        )
    assert batch["input_ids"].tolist() == [[THE, CAT, STOP, GOOD, EOS], [DOG, STOP, BAD, BAD, BAD]]
    assert batch["labels"].tolist() == [[-100] * 3 + [GOOD, EOS], [-100] * 2 + [BAD] * 3]


@pytest.mark.slow
def test_it_learns_and_rl_starts_from_it(sft, train):
    assert sft("--epochs=40", "--micro-batch-size=4", "--gradient-checkpointing") == 0
    summary = summary_of("tuned")
    assert (summary["examples"], summary["held_out"]) == (30, 4)
    assert summary["validation_loss"] < 0.5 < 1.5 < summary["validation_loss_before"]
    model = AutoModelForCausalLM.from_pretrained("tuned/model")
    assert model(torch.tensor([[THE, CAT], [THE, DOG]])).logits[:, -1].argmax(-1).tolist() == [
        GOOD,
        BAD,
    ]
    assert train("--model=tuned") == 0


def test_on_a_book(sft):
    Path("book.txt").write_text("the cat good . a dog bad .\n" * 50)
    Path("task.toml").write_text("temperature = 0.7")  # For the commands that sample.
    assert sft("--config=task.toml", "--data=book.txt", "--block-tokens=16", "--epochs=30") == 0
    summary = summary_of("tuned")
    assert (summary["examples"], summary["held_out"]) == (26, 3)
    assert summary["validation_loss"] < math.log(8) / 4


def test_earlier_replies_are_learned_with_their_reasoning(sft, monkeypatch):
    tokenizer, batches = tokenizer_of(TEMPLATES["qwen3"]), []
    tokenizer.save_pretrained("chat")
    toys.of_family("llama", vocab_size=300, max_position_embeddings=256).save_pretrained("chat")
    replies = [{"role": "assistant", "content": x, "reasoning_content": f"so {x}"} for x in "ab"]
    turns = [one for reply in replies for one in ({"role": "user", "content": "?"}, reply)]
    write_rows("d.jsonl", [{"messages": turns}])
    collate = _trainer._collate
    monkeypatch.setattr(_trainer, "_collate", lambda x: batches.append(collate(x)) or batches[-1])
    assert sft("--model=chat", "--held-out=0") == 0
    learned = [tokenizer.decode(row[row >= 0]) for batch in batches for row in batch["labels"]]
    assert sorted(learned) == [f"<think>so {x}</think>{x}<|end|>" for x in "ab"]


def test_stopped_and_resumed(sft, monkeypatch):
    assert sft("--out=unbroken", "--epochs=2") == 0
    collate, calls = _trainer._collate, []

    def interrupted(examples):
        calls.append(examples)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return collate(examples)

    monkeypatch.setattr(_trainer, "_collate", interrupted)
    assert sft("--epochs=2") == 130
    Path("tuned/checkpoints/checkpoint-7").mkdir()  # As a kill during a save leaves it.
    assert sft("--epochs=2", "--resume") == 0
    found, wanted = (load_file(f"{out}/model/model.safetensors") for out in ("tuned", "unbroken"))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.slow
def test_in_two_processes(sft, tmp_path):
    assert sft("--epochs=10") == 0
    run_command(
        "fork",
        "sft",
        f"--config={tmp_path}/tuned/config.toml",
        f"--out={tmp_path}/two",
    )
    one, two = summary_of("tuned"), summary_of("two")
    assert two["validation_loss_before"] == pytest.approx(one["validation_loss_before"])
    assert two["validation_loss"] < two["validation_loss_before"] / 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", "prompt,completion\na,b\nc,\n", "line 3: completion is missing"),
        ("d.csv", "prompt,label\na,b\n", "line 2: expected a column completion, got prompt, label"),
        ("d.txt", '{"prompt": "a", "completion": "b"}', "this looks like a table"),
        ("d.txt", "\n", "holds no text"),
    ],
)
def test_bad_data(sft, capsys, name, content, message):
    Path(name).write_text(content)
    assert sft(f"--data={name}") == 1
    assert message in capsys.readouterr().err
    assert not Path("tuned/config.toml").exists()


def test_by_default_an_example_is_whole_or_refused(sft, capsys):
    pair, model = ("the " * 7, "good " * 40), toys.model()
    whole = _examples.completion_examples(
        [pair], model, toys.tokenizer(), _examples.ExampleFormat()
    )
    assert [(list(ids), spans) for ids, spans in whole] == [
        ([THE] * 7 + [GOOD] * 40 + [EOS], [(7, 48)])
    ]
    write_rows("d.jsonl", [*ROWS, {"prompt": "the " * 8, "completion": pair[1]}])
    assert sft() == 1
    assert "d.jsonl, line 31: the example has 49 tokens" in capsys.readouterr().err


# Room for neither, and for the weights but not for Adam's state, which torch.save writes.
@pytest.mark.parametrize("room", [10_000, 30_000])
@pytest.mark.slow
def test_a_full_disk_is_named_in_one_line(sft, capsys, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        assert sft() == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "error: could not write tuned/checkpoints: " in capsys.readouterr().err.splitlines()[-1]
    assert sft("--resume") == 0
