import re
import signal
import threading
from pathlib import Path

import pytest

from rlhf_ext._cli import main
from rlhf_ext._lm import Classifier
from rlhf_ext._settings import ComputeSettings
from rlhf_ext.feedback import _labelers
from rlhf_ext.feedback._labels import Store, version_of
from rlhf_ext.feedback._online import _collector
from rlhf_ext.feedback._online._schedule import Schedule
from tests.feedback import helpers
from tests.feedback.helpers import summary_of
from tests.launching import run_command
from tests.train import toys
from tests.train.toys import metrics_of

PICK = "--labeler=tests.feedback.helpers:pick"
SMALL = ["--total-labels=24", "--initial-labels=8", "--label-lookahead=2", "--steps=4"]


@pytest.fixture
def online(tmp_path, monkeypatch):
    usual = [flag for flag in toys.flags(tmp_path) if not flag.startswith("--reward")]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_labelers, "_POLL_SECONDS", 0.01)
    helpers.asked.clear()
    usual += ["--out=run", "--reward-learning-rate=0.01", "--reward-normalization-samples=32"]
    return lambda *flags: main([*usual, *flags])


def test_the_schedule():
    schedule = Schedule(initial=1000, total=5000, steps=2000, lookahead=1000, retrainings=19)
    assert [schedule.due(step) for step in (0, 500, 1000, 2000)] == [1000, 2750, 4000, 5000]
    assert [schedule.to_request(step) for step in (0, 500, 1500)] == [2000, 3750, 5000]
    firsts = {schedule.round(step): schedule.due(step) for step in reversed(range(2000))}
    assert firsts == {k: pytest.approx(1000 + 200 * k, abs=4) for k in range(20)}
    assert Schedule(50, 50, 10, 5, 19).round(9) == 0


@pytest.mark.slow
def test_it_learns_what_the_labeler_likes(online, tmp_path, capsys):
    sizes = ["--total-labels=500", "--initial-labels=200", "--label-lookahead=10", "--steps=16"]
    task = ["--batch-size=32", "--max-response-tokens=3", "--cut-off=score", "--beta=0.1"]
    assert online(PICK, *sizes, *task, "--validation-share=0.3") == 0
    metrics, schedule = metrics_of(tmp_path / "run"), Schedule(200, 500, 16, 10, 2)
    assert [row["labels_due"] for row in metrics] == [schedule.due(step) for step in range(16)]
    assert [row["reward_round"] for row in metrics] == [0] * 3 + [1] * 4 + [2] * 9
    assert "win_rate" not in metrics[0]
    assert metrics[-1]["win_rate"] > 0.7
    assert metrics[-1]["agreement"] == 1
    assert metrics[-1]["labels_person"] == metrics[-1]["labels_mock"] == 0
    assert 10 < metrics[-1]["repeated_queries"] < 45
    assert (
        metrics[-1]["labels_function"]
        == 500 + 4 * metrics[-1]["repeated_queries"]
        == len(helpers.asked)
    )
    assert summary_of("run/reward")["labels"] == metrics[7]["labels_function"]

    validating = [
        a.query.sources for a in Store(Path("run")).answers() if "reference" in a.query.sources
    ]
    assert {sources.count("reference") for sources in validating} == {2}
    assert len(set(validating)) == 6
    out = capsys.readouterr().out
    assert "The policy won" in out
    assert "person" not in out


def test_offline_with_the_mock(online, tmp_path):
    toys.save("judge", toys.classifier(["negative", "positive"]))
    assert (
        online("--labeler=judge", "--total-labels=20", "--initial-labels=20", "--repeat-share=0")
        == 0
    )
    assert {(row["labels_mock"], row["reward_round"]) for row in metrics_of(tmp_path / "run")} == {
        (20, 0)
    }

    judge = Classifier.named("judge", "cpu", ComputeSettings(), None, False)
    for answer in Store(Path("run")).answers():
        scores = judge([answer.query.prompt] * 4, answer.query.responses)
        assert scores[answer.best] == pytest.approx(scores.max().item(), abs=1e-5)
        assert all(text.strip() for text in answer.query.responses)

    assert main(["label", "run", "--export=l.jsonl"]) == 0
    assert main(["label", "run", "--export=l.jsonl"]) == 1
    assert (
        main(["train-reward", "--labels=l.jsonl", "--model=toy", "--stop-strings=.", "--out=rm"])
        == 0
    )
    assert summary_of("rm")["kinds"] == {"mock": 20}


@pytest.mark.parametrize(("at", "status"), [(3, 1), (15, 1), (3, 143), (15, 143)])
@pytest.mark.slow
def test_no_label_is_asked_for_twice(online, tmp_path, monkeypatch, at, status):
    assert online(PICK, *SMALL, "--repeat-share=0.2", "--out=unbroken") == 0
    wanted, pick = helpers.asked.copy(), helpers.pick
    helpers.asked.clear()

    def failing(*query):
        if len(helpers.asked) == at:
            if status == 1:
                raise ConnectionError
            signal.raise_signal(signal.SIGTERM)
        return pick(*query)

    with monkeypatch.context() as patch:
        patch.setattr(helpers, "pick", failing)
        assert online(PICK, *SMALL, "--repeat-share=0.2") == status
    assert main(["train", "--out=run", "--resume"]) == 0
    assert helpers.asked == wanted
    assert metrics_of(tmp_path / "run") == metrics_of(tmp_path / "unbroken")


@pytest.mark.slow
def test_training_waits_for_one_person_who_skips_some(online, tmp_path):
    done, received = threading.Event(), []

    def person():
        while not done.wait(0.005):
            if version_of(Path("run/labels.db")) and (
                query := (store := Store(Path("run"))).next_for("a")[0]
            ):
                store.answer(query.id, "person", "a", None if query.id % 3 == 0 else query.id % 4)
                received.append(query.id)

    (thread := threading.Thread(target=person)).start()
    try:
        assert online("--labeler=people", *SMALL, "--repeat-share=0.3") == 0
    finally:
        done.set()
        thread.join()
    metrics = metrics_of(tmp_path / "run")
    assert [row["labels_due"] for row in metrics] == [8, 15, 20, 23]
    assert all(
        row["labels_due"] <= row["labels_person"] <= row["labels_due"] + 2 for row in metrics
    )
    assert len(received) > 24


@pytest.mark.slow
def test_in_two_processes(online, tmp_path):
    # With seed 0 one random number falls within rounding of the border between two tokens.
    assert online(PICK, *SMALL, "--seed=1") == 0
    run_command(
        "fork",
        "train",
        f"--config={tmp_path}/run/config.toml",
        f"--out={tmp_path}/two",
    )
    assert Store(Path("two")).answers() == Store(Path("run")).answers()
    assert metrics_of(Path("two")) == [
        pytest.approx(row, rel=1e-2, abs=1e-3) for row in metrics_of(Path("run"))
    ]


@pytest.mark.parametrize("given", [4, -1, 1.0, True, None, "a"])
@pytest.mark.mostly_slow
def test_a_labeler_must_give_an_index(online, monkeypatch, capsys, given):
    monkeypatch.setattr(helpers, "pick", lambda *_: given)
    assert online(PICK, *SMALL) == 1
    assert f"from 0 to 3, got {given!r}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([PICK, "--reward=math:sqrt"], "--labeler or --reward, not both"),
        ([PICK, "--initial-labels=5000"], "at most total_labels"),
        (["--initial-labels=50"], "initial_labels needs --labeler"),
        (["--labeler=missing:pick"], "could not import"),
    ],
)
def test_bad_settings(online, capsys, flags, message):
    assert online(*flags) == 1
    assert message in capsys.readouterr().err
    assert not Path("run/config.toml").exists()


def test_a_long_collection_shows_its_progress(online, monkeypatch, capsys):
    monkeypatch.setattr(_collector, "_BAR_DELAY", 0)
    assert online(PICK, *SMALL) == 0
    assert re.search(r"queries: .* 10/17 ", capsys.readouterr().err)


def test_a_resumed_run_knows_at_once_which_labels_its_last_reward_model_has_read(
    online, monkeypatch
):
    assert online(PICK, *SMALL) == 0
    read = (store := Store(Path("run"))).facts()["last_read"]
    assert read == summary_of("run/reward")["last_event"] > 0
    store.note(last_read=0)  # As in a file of an earlier release.
    monkeypatch.setattr(Store, "steps_marked", lambda _: 99)
    monkeypatch.setattr(Store, "mark", lambda *_: open("stop here"))  # noqa: SIM115
    assert main(["train", "--out=run", "--resume"]) == 1
    assert store.facts()["last_read"] == read
