"""Rounding alone never moves the weights, though whitening and Adam scale any signal up."""

from dataclasses import replace

import pytest
import torch

from rlhf_ext._lm import Classifier
from rlhf_ext._settings import ComputeSettings
from tests.batches import assert_within
from tests.train import toys
from tests.train.toys import EOS, GOOD, PROMPTS, trainer_of, weights_of

GRPO = {"advantage": "grpo", "samples_per_prompt": 4}
RLOO = GRPO | {"advantage": "rloo"}
UP = torch.tensor(0.7).nextafter(torch.tensor(1.0)).item()


def in_turn(*scores):
    return lambda responses: [scores[at % len(scores)] for at in range(len(responses))]


@pytest.mark.parametrize(
    "scores", [(0,), (0.7, UP, 0.7), (0.1 + 0.2 - 0.3, 0, 0)], ids=["zero", "an ulp", "nearly zero"]
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"stop_strings": (".",)},
        {"whiten_rewards": True, "max_response_tokens": 1},
        GRPO,
        GRPO | {"lora_rank": 2, "micro_batch_size": 3},
        GRPO | {"bf16": True},
        RLOO,
    ],
    ids=str,
)
@pytest.mark.mostly_slow
def test_equal_scores_leave_the_starting_model_as_it_is(settings, scores):
    usual = {"steps": 3, "batch_size": 8, "max_response_tokens": 6, "learning_rate": 0.01}
    trainer = trainer_of(toys.model(0.3), in_turn(*scores), **usual | settings)
    before = weights_of(trainer)
    rows = list(trainer.train(PROMPTS))
    assert [(row["kl"], row["gradient_norm"]) for row in rows] == [(0, 0)] * 3
    for name, weight in weights_of(trainer).items():
        assert torch.equal(weight, before[name]) or name.startswith("value_head"), name


@pytest.mark.parametrize("settings", [{}, GRPO, RLOO, {"lora_rank": 2}], ids=str)
def test_a_small_real_difference_is_learned_from(settings):
    trainer = trainer_of(reward=in_turn(1, 1.0001), **settings)
    assert trainer.update(trainer.rollout(PROMPTS))["gradient_norm"] > 0
    assert trainer.rollout(PROMPTS).kl.any()


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_sums_that_are_equal_tie(kind):
    rewards = {"a": lambda responses: kind([1.1, 3.3]), "b": lambda responses: kind([2.2, 0])}
    trainer = trainer_of(reward=rewards, **GRPO | {"samples_per_prompt": 2})
    rollout = trainer.rollout(["cat"])
    assert not rollout.advantages.any()
    assert trainer.update(rollout)["tied_groups"] == 1


def test_rewards_are_added_before_they_are_rounded():
    rewards = {"a": in_turn(1e8 + 1, 1e8), "b": in_turn(-1e8)}
    assert trainer_of(reward=rewards).rollout(["cat"] * 2).scores.tolist() == [1, 0]


def test_a_classifier_gives_equal_responses_one_score():
    judge = Classifier(
        toys.classifier(["x"]), toys.tokenizer(), ComputeSettings(micro_batch_size=2)
    )
    calls = []
    judge.scores = lambda rows: calls.append(rows) or torch.tensor(rows).sum(-1) + len(calls) / 1e3
    scores = judge(["cat"] * 5, [" good", " bad", " good", " good", " good"]).tolist()
    assert scores[0] == scores[2] == scores[3] == scores[4] != scores[1]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [(GRPO, [1.24, 0.34, -0.56, -1.01]), (RLOO, [0.367, 0.1, -0.167, -0.3]), ({"lam": 1.0}, None)],
    ids=str,
)
def test_an_edit_to_the_rewards_counts_only_under_the_mask(monkeypatch, settings, wanted):
    toys.script_samples(monkeypatch, [[GOOD] * (n - 1) + [EOS] * (7 - n) for n in (1, 3, 5, 6)])
    trainer = trainer_of(reward=in_turn(1), max_response_tokens=6, **settings)
    rollout = trainer.rollout(["cat"] * (4 // trainer.config.samples_per_prompt))
    edited = trainer._with_edits(replace(rollout, rewards=rollout.rewards - 0.1))
    # A critic that has not been fitted starts from the mean return.
    assert_within(edited.advantages[:, 0], wanted or [0.275, 0.075, -0.125, -0.225], 6e-3)
