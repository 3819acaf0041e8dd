"""What each command keeps from training, and `eval_prompts`."""

import itertools
import json
import random
import re
from pathlib import Path

import pytest

from rlhf_ext import _data, _lm
from rlhf_ext._cli import main
from rlhf_ext._data import turn
from rlhf_ext.feedback._labels import Store
from rlhf_ext.feedback._reward import SplitLabels
from rlhf_ext.train import PPOTrainer
from tests.feedback.helpers import summary_of, write_rows
from tests.train import toys

PROMPTS = [" ".join(words) for words in itertools.product(toys.WORDS[2:], repeat=3)]
QUICK = ["--frontier-prompts=0", "--queries=48"]


def spy(monkeypatch, owner, name, note):
    """Calls `note` with the result and the arguments of each call."""
    inner = getattr(owner, name)

    def outer(*args, **kwargs):
        note(result := inner(*args, **kwargs), *args)
        return result

    monkeypatch.setattr(owner, name, outer)


@pytest.fixture
def trained_on(monkeypatch):
    seen = []
    spy(monkeypatch, PPOTrainer, "update", lambda _, __, rollout: seen.extend(rollout.prompts))
    return seen


def evaluated_on(*flags, out="e"):
    assert main(["evaluate", f"--out={out}", *QUICK, *flags]) == 0
    lines = Path(out, "samples.jsonl").read_text().splitlines()
    return {json.loads(line)["prompt"] for line in lines}


def test_no_command_learns_what_train_holds_out(train, trained_on, monkeypatch):
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    assert train("--steps=1", "--batch-size=216", "--seed=1", "--eval-episodes=0") == 0
    held = evaluated_on("--from-run=run")
    assert 10 < len(held) < 35
    assert set(trained_on) == set(PROMPTS) - held

    # Each has another seed, another order, only some of the rows, and another spelling.
    some = random.Random(0).sample(PROMPTS, 150)
    wanted, learned = set(some) - held, set()
    rows = [{"prompt": f"{p} ", "chosen": "good", "rejected": "bad"} for p in some]
    write_rows("labels.jsonl", rows)
    spy(
        monkeypatch,
        SplitLabels,
        "of",
        lambda x, *_: learned.update(c.prompt.text for c in x.training),
    )
    usual = ["--model=toy", "--batch-size=64", "--seed=2"]
    fit = ["train-reward", "--labels=labels.jsonl", "--normalization-samples=8", "--out=rm"]
    assert main([*fit, *usual]) == 0
    assert {prompt.strip() for prompt in learned} == wanted

    examples = []
    rows = [{"messages": [turn("user", p), turn("assistant", "good")]} for p in some]
    write_rows("chats.jsonl", rows)
    spy(monkeypatch, _lm, "SupervisedTrainer", lambda _, __, given, *___: examples.extend(given))
    assert main(["sft", "--data=chats.jsonl", "--out=tuned", "--epochs=1", *usual]) == 0
    assert {toys.tokenizer().decode(ids[:3]) for ids, _ in examples} == wanted


@pytest.fixture
def book(train):
    """Writes a book, and returns its sentences. The last repeats the first."""
    words = [word for word in toys.WORDS[2:] if word != "."]
    sentences = [" ".join(some) + " ." for some in itertools.product(words, repeat=3)][:100]
    Path("book.txt").write_text("\n".join([*sentences, sentences[0]]))
    return sentences


@pytest.fixture
def learned_blocks(monkeypatch):
    seen = []
    spy(monkeypatch, _lm, "SupervisedTrainer", lambda _, __, given, *___: seen.append(given))
    return seen


def test_sft_and_train_hold_out_the_same_end_of_a_book(train, book, trained_on, learned_blocks):
    assert main(["sft", "--data=book.txt", "--model=toy", "--out=tuned", "--epochs=1"]) == 0
    learned = toys.tokenizer().decode([i for ids, _ in learned_blocks[0] for i in ids])
    passages = ["--prompts=book.txt", "--book", "--book-min-tokens=4", "--book-max-tokens=4"]
    assert train(*passages, "--steps=1", "--batch-size=92", "--eval-episodes=0") == 0
    held = evaluated_on("--from-run=run")
    assert len(held) == 9
    assert held == set(book[-9:]) == set(book) - set(trained_on)
    assert book[-11] in learned
    assert not any(passage in learned for passage in held)


def test_a_stored_sft_run_keeps_its_blocks_of_a_book(book, learned_blocks, monkeypatch):
    flags = ["sft", "--data=book.txt", "--model=toy", "--out=tuned", "--block-tokens=16"]
    with monkeypatch.context() as patch:
        patch.setattr("rlhf_ext._runs.Run.write_summary", lambda *_: None)
        assert main([*flags, "--epochs=1"]) == 0
    config = Path("tuned/config.toml")
    config.write_text(re.sub(r"(?m)^held_out_by.*\n", "", config.read_text()))
    assert main([*flags, "--resume"]) == 0
    assert [sum(len(ids) for ids, _ in run) for run in learned_blocks] == [360, 23 * 16]


def test_the_rule_reads_only_the_opening():
    rule, system = _data.HoldOut(0.3), turn("system", "Be caf\u00e9 brief.")
    wanted = rule.rows(_data.as_prompts([[system, turn("user", p)] for p in PROMPTS]))
    later = [turn("assistant", "a"), turn("user", "dog")]
    for rows in (
        [{"system": "Be  cafe\u0301 brief.\n", "question": p} for p in PROMPTS],
        [[system, {"from": "human", "value": p}, *later] for p in PROMPTS],
    ):
        assert rule.rows(_data.as_prompts(rows)) == wanted
    assert set() == _data.HoldOut(0).rows(PROMPTS) < _data.HoldOut(0.1).rows(PROMPTS)
    assert _data.HoldOut(0.1).rows(PROMPTS) < rule.rows(PROMPTS)
    assert len(_data.HoldOut(_data.HELD_OUT).rows(_data.read_prompts(_data.OPENINGS))) == 35


def test_something_is_always_left_to_train_on():
    rule = _data.HoldOut(0.1)
    training, (first, second, *_) = rule.split(PROMPTS)
    assert rule.split([first, second]) == ([first, second], [])
    assert rule.split([first] * 3 + [second, training[0]]) == ([first] * 3 + training[:1], [second])


@pytest.mark.slow
def test_labels_from_a_run_still_give_an_accuracy(train, tmp_path, monkeypatch):
    flags = [flag for flag in toys.flags(tmp_path) if not flag.startswith("--reward")]
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    flags += ["--labeler=tests.feedback.helpers:pick", "--total-labels=80", "--initial-labels=80"]
    splits = []
    spy(monkeypatch, SplitLabels, "of", lambda split, *_: splits.append(split))
    assert main([*flags, "--steps=1", "--reward-normalization-samples=8", "--out=run"]) == 0
    asked = {answer.query.prompt for answer in Store(Path("run")).answers()}
    assert not asked & evaluated_on("--from-run=run")
    assert main(["label", "run", "--export=l.jsonl"]) == 0
    fit = ["train-reward", "--labels=l.jsonl", "--model=toy", "--normalization-samples=8"]
    assert main([*fit, "--out=rm"]) == 0
    online, offline = ({c.prompt.text for c in split.held_out} for split in splits)
    assert online == offline
    assert 2 < summary_of("rm")["held_out"] < 20


def test_a_run_whose_seed_drew_its_split_keeps_it(train, trained_on, monkeypatch, capsys):
    prompts = PROMPTS[:60]
    Path("prompts.txt").write_text("\n".join(prompts))
    held = set(random.Random(5).sample(prompts, 12))
    # With no step taken, such a run differs from today's in its config.toml alone.
    with monkeypatch.context() as patch:
        patch.setattr("rlhf_ext._cli._train._take_steps", lambda *_: None)
        assert train("--seed=5", "--steps=1", "--batch-size=48") == 0
    config = Path("run/config.toml")
    config.write_text(re.sub(r"(?m)^(held_out|training_prompts).*\n", "", config.read_text()))
    for steps in (1, 2):
        assert main(["train", "--out=run", "--resume", f"--steps={steps}"]) == 0
        assert set(trained_on) == set(prompts) - held
    assert evaluated_on("--from-run=run") == held
    named = ["--model=run/model", "--against=toy", "--reward=tests.train.toys:goodness"]
    assert evaluated_on(*named, "--prompts=prompts.txt", "--held-out-only", out="named") == held
    Path("prompts.txt").write_text("\n".join(prompts[1:]))
    assert main(["evaluate", "--from-run=run", "--out=changed"]) == 1
    assert "which it held out is not known" in capsys.readouterr().err


def test_a_seeded_split_keeps_equal_prompts_on_one_side():
    rule, prompts = _data.SeededSplit(0.1, seed=0), [str(i % 20) for i in range(60)]
    training, held_out = rule.split(prompts)
    assert (len(training), len(held_out)) == (48, 4)
    assert not set(training) & set(held_out)
    assert rule.split(["one"]) == (["one"], [])
    held = rule.rows(prompts)
    assert (len(held), len({prompts[row] for row in held})) == (6, 2)
    assert len(rule.rows(["same"] * 30)) == 3
    assert _data.SeededSplit(0.5, 0).rows(["one"]) == _data.SeededSplit(0, 0).rows(prompts) == set()


@pytest.mark.filterwarnings("ignore:Prompts that are also in eval_prompts")
def test_the_command_does_not_train_on_eval_prompts(train, trained_on, capsys):
    write_rows("test.jsonl", [{"messages": [turn("user", "a  dog")]}, {"messages": "dog"}])
    assert train("--eval-prompts=prompts.txt") == 1
    assert "every prompt to train on is also in eval_prompts" in capsys.readouterr().err
    assert train("--eval-prompts=test.jsonl") == 0
    assert set(trained_on) == set(toys.PROMPTS) - {"a dog"}
    Path("other.txt").write_text("a dog\ncat")
    assert train("--resume", "--steps=4", "--eval-prompts=other.txt") == 1
    assert "must leave the same prompts for training" in capsys.readouterr().err


def test_python_does_not_train_on_eval_prompts(tmp_path, trained_on):
    (path := tmp_path / "test.txt").write_text("a dog")
    trainer = toys.trainer_of(steps=1, eval_prompts=path)
    with pytest.warns(UserWarning, match="left out of training: 1"):
        batches, steps = trainer.batches(toys.PROMPTS), trainer.train(toys.PROMPTS)
    assert "eval/score" in next(steps)
    assert set(trained_on) == set(next(batches)) == set(toys.PROMPTS) - {"a dog"}


def test_python_and_the_command_read_eval_prompts_alike(train, monkeypatch):
    chat = [turn("user", "a"), turn("assistant", "dog"), turn("user", "cat")]
    write_rows("test.jsonl", [{"messages": chat}])
    seen = []
    spy(monkeypatch, PPOTrainer, "evaluate", lambda _, __, given: seen.append(given[0].turns))
    assert train("--eval-prompts=test.jsonl", "--steps=1") == 0
    list(toys.trainer_of(steps=1, eval_prompts="test.jsonl").train(toys.PROMPTS))
    assert seen == [chat] * 3
