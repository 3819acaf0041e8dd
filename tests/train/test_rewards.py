"""Rewards by name, several of them, None, and evaluation while training."""

import asyncio
import functools
import json
import math
import threading
from pathlib import Path

import pytest
import torch

from rlhf_ext._cli import main
from rlhf_ext._data import turn
from rlhf_ext.train import PPOTrainer
from tests.batches import assert_within
from tests.feedback.helpers import summary_of, write_rows
from tests.train import toys
from tests.train.toys import BAD, EOS, GOOD, PROMPTS, metrics_of, trainer_of, weights_of

ROW, GROUPS = {"prompt": "cat", "answer": 7}, {"advantage": "grpo", "samples_per_prompt": 4}


def length(completion_ids, **_):
    return [len(ids) if len(ids) > 1 else None for ids in completion_ids]


def echoing(source, seen):
    return eval(f"lambda {source}: seen.append(dict(locals())) or [0]", {"seen": seen})


@pytest.mark.parametrize(
    ("parameters", "wanted"),
    [
        ("a, b", {"a": ["cat"], "b": [" good"]}),
        ("prompt, answer", {"prompt": ["cat"], "answer": [" good"]}),
        ("responses, prompts", {"prompts": ["cat"], "responses": [" good"]}),
        ("queries, responses, /", {"queries": ["cat"], "responses": [" good"]}),
        ("completions, answer", {"completions": [" good"], "answer": [7]}),
        ("answer, *, completion_ids", {"completion_ids": [[GOOD, EOS]], "answer": [7]}),
        (
            "completions, **kw",
            {
                "completions": [" good"],
                "kw": {"answer": [7], "prompts": ["cat"], "completion_ids": [[GOOD, EOS]]},
            },
        ),
    ],
)
def test_arguments_go_by_name(monkeypatch, parameters, wanted):
    toys.script_samples(monkeypatch, [[GOOD, EOS]])
    trainer_of(reward=echoing(parameters, seen := [])).rollout([ROW])
    assert seen == [wanted]


def test_for_a_conversation_completions_are_messages(monkeypatch):
    toys.script_samples(monkeypatch, [[GOOD, EOS]])
    write = [turn("user", "cat")]
    trainer_of(reward=echoing("prompts, completions", seen := [])).rollout([{"prompt": write}])
    assert seen == [{"prompts": [write], "completions": [[turn("assistant", " good")]]}]


def test_a_column_is_not_taken_for_a_part_of_the_batch(monkeypatch):
    toys.script_samples(monkeypatch, [[GOOD, EOS]])
    row = ROW | {"responses": "a", "completions": "b"}
    trainer_of(reward=echoing("prompts, responses, **kw", seen := [])).rollout([row])
    assert (seen[0]["responses"], seen[0]["kw"]["completions"]) == ([" good"], ["b"])
    for parameters, words in [
        ("prompts, responses, completions", "both a column and the batch's own"),
        ("solution, completions, **kw", "takes solution, but the prompts have no such column"),
    ]:
        with pytest.raises(ValueError, match=words):
            trainer_of(reward=echoing(parameters, seen)).rollout([row])


def test_decorators():
    wrapper = functools.wraps(toys.goodness)(lambda *args: [2.0 for _ in args[1]])
    assert trainer_of(reward=wrapper).rollout(["cat"]).scores.tolist() == [2]

    def of_trl(completions, answer=None, **_):
        return [0] * len(completions)

    with pytest.raises(TypeError, match=r"put functools\.wraps on the wrapper"):
        trainer_of(reward=lambda *args, **kwargs: of_trl(*args, **kwargs))


def test_a_coroutine_keeps_its_loop_even_inside_another():
    limit = asyncio.Semaphore(1)

    async def one():
        async with limit:
            return await asyncio.sleep(0, 3.0)

    async def slow(completions):
        return await asyncio.gather(*(one() for _ in completions))

    async def as_in_a_notebook():
        return trainer_of(reward=slow).rollout(["cat"] * 2).scores.tolist()

    assert [asyncio.run(as_in_a_notebook()) for _ in range(2)] == [[3, 3]] * 2


def test_several_with_weights_and_none(monkeypatch):
    toys.script_samples(monkeypatch, [[GOOD, EOS], [BAD, EOS], [EOS, EOS], [GOOD, GOOD]])
    rewards = {
        "good": lambda responses: [x.count("good") or None for x in responses],
        "length": length,
    }
    trainer = trainer_of(reward=rewards, reward_weights=(2, -0.5), max_response_tokens=2, **GROUPS)
    rollout = trainer.rollout(["cat"])
    torch.testing.assert_close(rollout.scores, torch.tensor([1, -1, math.nan, 3]), equal_nan=True)
    assert_within(rollout.advantages[:, 0], [0, -1, 0, 1], 1e-5)
    assert rollout.mask.any(1).tolist() == [True, True, False, True]
    metrics = trainer.update(rollout)
    assert [metrics[k] for k in ("score", "reward/good", "reward/length")] == [1, 1.5, 2]
    with pytest.raises(ValueError, match="a number for each of the 2 rewards, got 1"):
        trainer_of(reward=rewards, reward_weights=(1,))


@pytest.mark.parametrize("settings", [{}, GROUPS])
def test_a_batch_that_nothing_judges_changes_no_weight(settings):
    trainer = trainer_of(reward=lambda responses: [None] * len(responses), **settings)
    before = weights_of(trainer)
    metrics = trainer.update(trainer.rollout(PROMPTS))
    assert "score" not in metrics
    assert all(map(math.isfinite, metrics.values()))
    torch.testing.assert_close(weights_of(trainer), before, rtol=0, atol=0)


@pytest.mark.slow
def test_the_command_with_two_rewards_and_an_evaluation(train, capsys):
    write_rows("test.jsonl", [{"prompt": "a cat"}, {"prompt": "the dog"}])
    both = ["--reward=tests.train.test_rewards:length", "--reward=tests.train.toys:noisy"]
    both = ["--reward=tests.train.toys:goodness", *both]
    both += ["--reward-weights", "1", "0.1", "0.5", "--steps=4"]
    assert train(*both, "--out=plain") == 0
    assert train(*both, "--eval-prompts=test.jsonl", "--eval-every=2", "--eval-temperature=0") == 0
    assert "On --eval-prompts after 0 steps: goodness" in capsys.readouterr().out
    rows = metrics_of(Path("run"))
    assert [{k: x for k, x in row.items() if "eval/" not in k} for row in rows] == metrics_of(
        Path("plain")
    )
    assert ["eval/goodness" in row for row in rows] == [False, True] * 2
    assert {"eval/score", "reward/goodness", "reward/length", "reward/noisy"} <= set(rows[-1])
    assert main(["report", "run"]) == 0
    assert "Evaluation" in Path("run/report.html").read_text()
    assert (
        main(["evaluate", "--from-run=run", "--out=e", "--queries=4", "--frontier-samples=4"]) == 0
    )
    assert summary_of("e")["reward"].count(" + ") == 2


def test_evaluation_from_python_is_greedy_and_changes_nothing(tmp_path):
    (path := tmp_path / "test.txt").write_text("a cat\nthe dog")
    runs = []
    for settings in ({}, {"eval_prompts": path, "eval_every": 1, "eval_temperature": 0}):
        toys.seed_all(0)
        trainer = trainer_of(
            model := toys.model(0.5), {"n": toys.noisy, "g": toys.goodness}, steps=2, **settings
        )
        runs.append(list(trainer.train(PROMPTS)))
    assert [{key: row[key] for key in runs[0][0]} for row in runs[1]] == runs[0]
    ids = torch.tensor([[toys.A, toys.CAT], [toys.THE, toys.DOG]])
    greedy = model.generate(ids, do_sample=False, max_new_tokens=20, pad_token_id=EOS)[:, 2:]
    assert runs[1][-1]["eval/g"] == ((greedy == GOOD).sum() - (greedy == BAD).sum()) / 2


@pytest.mark.parametrize("failing_call", [3, 4])  # In the first evaluation, and in the next step.
def test_a_bad_score_names_the_function_and_the_row_and_the_step_is_saved(
    train, capsys, failing_call
):
    Path(f"bad{failing_call}.py").write_text(
        "calls = []\ndef odd(responses):\n    calls.append(1)\n"
        f"    second = float('nan' if len(calls) == {failing_call} else 0)\n"
        "    return [0, second] + [0] * (len(responses) - 2)"
    )
    Path("test.txt").write_text("a cat\nthe dog")
    flags = ["--eval-prompts=test.txt", "--eval-every=1", "--eval-episodes=0"]
    assert train(f"--reward=bad{failing_call}.py:odd", *flags) == 1
    assert "the reward odd must be finite, got nan in row 1" in capsys.readouterr().err
    assert json.loads(Path("run/samples-after.json").read_text())["step"] == 1
    assert len(metrics_of(Path("run"))) == 1


def test_the_upper_clip_and_a_constant_rate():
    found = {}
    for high in (None, 0.2, 100.0):
        torch.manual_seed(0)
        settings = {"steps": 2, "epochs": 4, "learning_rate": 0.02, "schedule": "constant"}
        found[high] = list(trainer_of(clip_high=high, **settings).train(PROMPTS))
    assert found[None] == found[0.2]
    assert found[100.0][0]["clip_fraction"] < found[0.2][0]["clip_fraction"]
    assert [row["learning_rate"] for row in found[None]] == [0.02] * 2


def test_a_tools_output_is_a_message_of_its_own():
    tokens = [toys.A, toys.CAT, GOOD, toys.THE, BAD, EOS]
    response, seen = {"tokens": tokens, "mask": [1, 1, 0, 1, 1, 1], "truncated": False}, []
    reward = echoing("completions, responses, completion_ids", seen)
    trainer = PPOTrainer(toys.model(), toys.tokenizer(), reward, generate=lambda _: [response])
    trainer.rollout([[turn("user", "dog")]])
    trainer.evaluate([[turn("user", "dog")]])
    messages = [turn("assistant", " a cat"), turn("tool", " good"), turn("assistant", " the bad")]
    wanted = {"completions": [messages], "completion_ids": [tokens]}
    assert seen == [wanted | {"responses": [" a cat good the bad"]}] * 2


def test_a_reward_may_change_what_it_gets():
    def popping(completions, completion_ids, task):
        for ids, messages in zip(completion_ids, completions, strict=True):
            assert ids
            ids.clear()
            del messages[0]["content"]
        return [cell["tests"].pop("first", 0) for cell in task]

    task = {"tests": {"first": 1}, "lock": threading.Lock()}
    trainer = trainer_of(reward={"a": popping, "b": popping}, **GROUPS)
    rollout = trainer.rollout([{"prompt": [turn("user", "cat")], "task": task}])
    assert rollout.scores.tolist() == [2] * 4
    assert task["tests"] == {"first": 1}


def silent(responses):
    return [None] * len(responses)


def test_a_run_that_nothing_judges_stops_also_when_resumed(train, capsys):
    for flags in ([], ["--resume"]):
        assert train("--reward=tests.train.test_rewards:silent", *flags) == 1
        assert "gave None for each of the last 18 responses" in capsys.readouterr().err
    trainer = trainer_of(reward=silent, steps=1000, batch_size=256, max_response_tokens=1)
    with pytest.raises(ValueError, match="each of the last 512 responses"):
        list(trainer.train(PROMPTS))
