"""Checkable rewards: columns for the reward, groups in place of a critic, and the objectives."""

import pytest
import torch

from rlhf_ext._cli import main
from rlhf_ext._data import turn
from rlhf_ext.train import PPOConfig
from tests.batches import assert_within
from tests.feedback.helpers import write_rows
from tests.train import toys
from tests.train.toys import BAD, EOS, GOOD, PROMPTS, metrics_of, trainer_of

ROWS = [{"prompt": "cat", "answer": "good", "id": 1}, {"prompt": "dog", "answer": "bad"}]


def correct(prompts, responses, answer):
    return [float(got.strip() == wanted) for got, wanted in zip(responses, answer, strict=True)]


@pytest.mark.parametrize(
    ("advantage", "wanted"), [("grpo", [1, 0, -1, 0, 0, 0]), ("rloo", [1.5, 0, -1.5, 0, 0, 0])]
)
def test_a_response_is_compared_with_the_others_to_its_prompt(monkeypatch, advantage, wanted):
    toys.script_samples(monkeypatch, [[GOOD, EOS], [EOS, EOS], [BAD, EOS], *[[GOOD, GOOD]] * 3])
    settings = {"samples_per_prompt": 3, "batch_size": 6, "max_response_tokens": 2}
    trainer = trainer_of(advantage=advantage, **settings)
    rollout = trainer.rollout(["cat", "dog"])
    assert rollout.prompts == ["cat"] * 3 + ["dog"] * 3
    assert_within(rollout.advantages, torch.tensor(wanted)[:, None] * rollout.mask, 1e-3)
    metrics = trainer.update(rollout)
    assert metrics["tied_groups"] == 0.5
    assert not {"value_loss", "explained_variance"} & set(metrics)


@pytest.mark.parametrize(
    ("advantage", "objective"),
    [("rloo", "ppo"), *(("grpo", name) for name in ("ppo", "gspo", "cispo", "sapo", "dppo"))],
)
@pytest.mark.slow
def test_it_learns_each_rows_answer(device, advantage, objective):
    task = {"max_response_tokens": 1, "steps": 60, "learning_rate": 0.005, "beta": 0.01}
    how = {"advantage": advantage, "objective": objective, "samples_per_prompt": 16}
    trainer = trainer_of(toys.model(0.2).to(device), correct, target_kl=None, **task, **how)
    scores = [metrics["score"] for metrics in trainer.train(ROWS)]
    assert scores[0] < 0.4
    assert scores[-1] > 0.9


def test_a_reward_gets_the_columns_that_it_asks_for():
    calls = []

    def takes_all(prompts, responses, **columns):
        calls.append((prompts, columns))
        return [0.0] * len(prompts)

    trainer_of(reward=takes_all).rollout(ROWS)
    conversation = [turn("system", "a"), turn("user", "cat")]
    trainer_of(reward=takes_all).rollout([conversation])
    assert calls == [
        (["cat", "dog"], {"answer": ["good", "bad"], "id": [1, None]}),
        ([conversation], {}),
    ]
    with pytest.raises(ValueError, match=r"the reward correct takes answer, .* columns are: none"):
        trainer_of(reward=correct).train(PROMPTS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"advantage": "grpo"}, "samples_per_prompt must be at least 2"),
        ({"samples_per_prompt": 5}, "batch_size must divide by samples_per_prompt"),
        ({"advantage": "rloo", "samples_per_prompt": 2, "cut_off": "bootstrap"}, "has no critic"),
    ],
)
def test_settings_that_make_no_groups(settings, message):
    with pytest.raises(ValueError, match=message):
        PPOConfig(**settings)


def test_the_reasoning_preset_from_the_command_line(train, tmp_path, capsys):
    write_rows("rows.jsonl", [row | {"system": "the"} for row in ROWS])
    usual = ["train", "--preset=reasoning", "--model=toy", "--prompts=rows.jsonl", "--out=run"]
    small = ["--steps=2", "--max-response-tokens=4", "--eval-episodes=4"]
    assert main([*usual, *small, "--reward=tests.train.test_groups:correct"]) == 0
    said = capsys.readouterr().out
    assert "ends at <eos>. After 4 tokens it is cut off, and paid its score." in said
    assert "tied_groups" in metrics_of(tmp_path / "run")[0]
    assert main(["report", "run", "--out=report.html"]) == 0
    assert "explained" not in (tmp_path / "report.html").read_text().lower()

    write_rows("rows.jsonl", [row | {"system": "the", "answer": "a"} for row in ROWS])
    assert main(["train", "--out=run", "--resume", "--steps=3"]) == 1
    assert "columns" in capsys.readouterr().err
