"""What a resumed run depends on is checked before anything is overwritten."""

import errno
import fcntl
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from rlhf_ext._cli import main
from rlhf_ext._lm.supervised import _trainer
from rlhf_ext.feedback import _labelers, _online, load_reward
from rlhf_ext.feedback._labels import Query, Store
from tests.runs.killing import flags_of
from tests.train import toys
from tests.train.toys import metrics_of


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kinds = {}

    def start(kind, *flags):
        if kind not in kinds:
            kinds[kind] = flags_of(kind, tmp_path)
        return main([*kinds[kind], "--out=run", "--resume", *flags])

    return start


def files():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def assert_refused(resume, capsys, message):
    before = files()
    assert resume() == 1
    assert message in capsys.readouterr().err
    assert files() == before


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-1500] + bytes(1500))


def lose_pages(path):
    path.write_bytes(path.read_bytes()[:8192].ljust(path.stat().st_size, b"\0"))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoint.safetensors", zero_the_end),
        ("reward/model/model.safetensors", zero_the_end),
        ("samples-before.json", zero_the_end),
        ("metrics.jsonl", lambda path: path.write_text("{\n" + path.read_text())),
        ("labels.db", Path.unlink),
        ("labels.db", lambda path: path.write_bytes(b"")),
        ("labels.db", lose_pages),
        ("labels.db", lambda path: shutil.copy("other/labels.db", path)),
        ("labels.db", lambda path: shutil.copy("earlier.db", path)),
        ("reward", lambda path: shutil.copytree("other/reward", path, dirs_exist_ok=True)),
        (
            "checkpoint.safetensors",
            lambda p: p.write_bytes(p.read_bytes().replace(b'"step\\', b'"stop\\')),
        ),
    ],
)
@pytest.mark.slow
def test_damage_is_refused_by_the_files_name(run, capsys, name, damage):
    assert run("online", "--steps=1") == run("online", "--steps=1", "--out=other") == 0
    shutil.copy("run/labels.db", "earlier.db")
    assert run("online", "--steps=2") == 0
    damage(Path("run", name))
    assert_refused(lambda: run("online"), capsys, f"run/{name}")


@pytest.mark.parametrize("name", ["model.safetensors", "trainer_state.json"])
def test_a_damaged_checkpoint_of_sft(run, capsys, monkeypatch, name):
    collate = _trainer._collate
    with monkeypatch.context() as patch:
        patch.setattr(_trainer, "_collate", lambda x: signal.raise_signal(15) or collate(x))
        assert run("sft") == 143
    zero_the_end(path := next(Path("run").rglob(name)))
    before = path.read_bytes()
    assert run("sft") == 1
    assert f"{path} is damaged" in capsys.readouterr().err
    assert path.read_bytes() == before


@pytest.mark.parametrize(("folder", "flag"), [("toy", "--model"), ("other", "--against")])
def test_an_evaluation_whose_model_has_changed(run, capsys, monkeypatch, folder, flag):
    with monkeypatch.context() as patch:
        patch.setattr(_labelers.Labeler, "finish_all", lambda *_: signal.SIGINT)
        assert run("evaluate") == 130
    toys.save(folder)
    assert_refused(lambda: run("evaluate"), capsys, f"the weights of {flag} are not those")


def test_a_reward_model_that_has_changed(run, capsys):
    toys.save("judge", toys.classifier(["negative", "positive"]))
    assert run("train", "--reward=judge", "--steps=1") == 0
    toys.save("judge", toys.classifier(["negative", "positive"]))
    assert_refused(lambda: run("train", "--reward=judge"), capsys, "the weights of --reward")


def test_metrics_without_their_last_newline(run):
    assert run("train", "--steps=2") == 0
    Path("run/metrics.jsonl").write_text(Path("run/metrics.jsonl").read_text().rstrip())
    assert run("train") == 0
    assert [row["step"] for row in metrics_of(Path("run"))] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_steps_taken_again_have_the_labels_and_the_reward_model_that_they_had(run):
    assert run("online") == 0
    expected = metrics_of(Path("run"))
    assert expected[-1]["reward_round"] == 2
    Path("run/checkpoint.safetensors").unlink()
    shutil.rmtree("run/model")
    assert run("online") == 0
    assert metrics_of(Path("run")) == expected


@pytest.mark.slow
def test_labels_that_give_no_reward_model_can_be_added_to(run, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            _online.LabelCollector,
            "_queries",
            lambda _, first, count: [
                Query(i, "cat", (" good",) * 4, ("policy",) * 4)
                for i in range(first, first + count)
            ],
        )
        assert run("online") == 1
    assert "between identical responses" in capsys.readouterr().err
    store = Store(Path("run"))
    store.add([Query(store.counts().made, "cat", (" good", " bad"), ("policy",) * 2)])
    assert run("online") == 0


@pytest.mark.slow
def test_before_and_after_are_scored_by_the_last_reward_model(run):
    assert run("online", "--eval-episodes=30") == 0
    for side in ("before", "after"):
        samples = json.loads(Path(f"run/samples-{side}.json").read_text())
        rows = samples["responses"] + samples["others"]
        scores = load_reward("run/reward")(*([r[k] for r in rows] for k in ("prompt", "response")))
        assert (len(rows), samples["reward_round"]) == (30, 2)
        assert [row["score"] for row in rows] == pytest.approx(scores.tolist(), abs=1e-4)
        assert samples["score"] == pytest.approx(scores.mean().item(), abs=1e-4)


def test_every_file_has_the_mode_of_the_umask(run):
    earlier = os.umask(0o022)
    try:
        assert run("online", "--steps=1") == 0
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o777 for path in files()} == {0o644}


def test_a_file_system_without_locks(run, capsys, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "lockf", refuse)
    assert run("online") == 1
    assert "a file system without locks" in capsys.readouterr().err
