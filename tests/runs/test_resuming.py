import copy
import itertools
import json
import math
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from build_tools.graph import ROOT
from rlhf_ext._cli import main
from rlhf_ext._runs import _folder, _locks, checkpoint_step
from rlhf_ext.train import PPOTrainer
from tests.train import toys
from tests.train.toys import PROMPTS, metrics_of, trainer_of, weights_of

CHECKPOINT = Path("run/checkpoint.safetensors")
STORED = ROOT / "tests" / "formats"


def assert_same_run(out, unbroken):
    assert metrics_of(out) == metrics_of(unbroken), out
    for name in ("model/model.safetensors", "samples-before.json", "samples-after.json"):
        assert (out / name).read_bytes() == (unbroken / name).read_bytes(), out / name
    found, wanted = (load_file(run / CHECKPOINT.name) for run in (out, unbroken))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def during_step(monkeypatch, step, action):
    update = PPOTrainer.update

    def disturbed(self, rollout):
        if self.step + 1 == step:
            action(self)
        return update(self, rollout)

    monkeypatch.setattr(PPOTrainer, "update", disturbed)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.mostly_slow
def test_a_signal_saves_and_stops(train, tmp_path, monkeypatch, number):
    assert train("--out=unbroken", "--adam=tensorflow") == 0
    handler = signal.getsignal(number)
    with monkeypatch.context() as patch:
        during_step(patch, 2, lambda _: signal.raise_signal(number))
        assert train("--adam=tensorflow") == 128 + number
    assert signal.getsignal(number) == handler
    assert checkpoint_step(CHECKPOINT) == 2
    assert Path("run/model/model.safetensors").exists()
    monkeypatch.chdir("toy")  # The run knows its settings, and where its files are.
    assert main(["train", "--out", "../run", "--resume"]) == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("trouble", "status"),
    [(KeyboardInterrupt, 130), (BrokenPipeError, 1), (torch.OutOfMemoryError, 1)],
)
@pytest.mark.slow
def test_steps_that_are_whole_are_saved_whatever_stops_the_next(
    train, tmp_path, monkeypatch, trouble, status
):
    def fail(_):
        if trouble is not KeyboardInterrupt:
            raise trouble
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    assert train("--out=unbroken") == 0
    with monkeypatch.context() as patch:
        during_step(patch, 3, fail)
        assert train() == status
    assert checkpoint_step(CHECKPOINT) == 2
    assert train("--resume") == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_signal_during_sampling_drops_that_batch(train, tmp_path, monkeypatch):
    assert train("--out=unbroken") == 0
    goodness, calls = toys.goodness, itertools.count(1)

    def reward(*texts):
        if next(calls) == 4:
            signal.raise_signal(signal.SIGTERM)
        return goodness(*texts)

    monkeypatch.setattr(toys, "goodness", reward)
    assert train() == 143
    assert checkpoint_step(CHECKPOINT) == 1
    assert train("--resume") == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda scores: [math.nan, *scores[1:]], "the reward must be finite, got nan"),
        (lambda scores: scores[1:], "one score per response, shape [6], got [5]"),
        (lambda scores: None, "the reward must return numbers"),
        (lambda scores: {}["key"], "toys:goodness raised KeyError: 'key' ("),
    ],
)
@pytest.mark.mostly_slow
def test_a_reward_that_fails_loses_no_step(train, tmp_path, monkeypatch, capsys, spoil, message):
    assert train("--out=unbroken") == 0
    goodness, calls = toys.goodness, []

    def reward(*texts):
        calls.append(texts)
        return spoil(goodness(*texts)) if len(calls) == 5 else goodness(*texts)

    monkeypatch.setattr(toys, "goodness", reward)
    assert train() == 1
    assert message in capsys.readouterr().err
    assert checkpoint_step(CHECKPOINT) == 2
    assert train("--resume") == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def spoil_second_gradient(trainer):
    factors = iter([1, math.inf])
    trainer._models.policy.model.transformer.ln_f.bias.register_hook(
        lambda gradient: gradient * next(factors)
    )


def fill_the_disk(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, resource.RLIM_INFINITY))


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (spoil_second_gradient, "the gradient is not finite"),
        (fill_the_disk, "could not write run/checkpoint.safetensors"),
    ],
)
@pytest.mark.slow
def test_the_last_checkpoint_stays_whole(train, tmp_path, monkeypatch, capsys, trouble, message):
    assert train("--out=unbroken") == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        during_step(patch, 2, trouble)
        try:
            assert train("--save-every=1") == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message in capsys.readouterr().err
    assert checkpoint_step(CHECKPOINT) == 1
    assert not list(Path("run").glob("*.partial"))
    assert train("--resume") == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_full_disk_under_the_metrics_is_named(tmp_path):
    (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"could not write .*metrics.jsonl.*No space left"):
        _folder.append_metrics(tmp_path, {"step": 1})


def test_another_run_is_never_overwritten(train, tmp_path, capsys):
    assert train() == 0
    contents = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    Path("other.txt").write_text("a cat")
    for flags, message in [
        ([], "run already holds a run"),
        (["--resume", "--seed=1"], "seed must stay 0, as in the run to resume, got 1"),
        (["--resume", "--reward=tests.train.toys:noisy"], "reward must stay"),
        (["--resume", "--prompts=other.txt"], "the prompts are not those"),
        (["--resume", "--steps=2"], "steps must be at least the 3 taken"),
    ]:
        assert train(*flags) == 1
        assert message in capsys.readouterr().err
    with _locks.locked(Path("run")):
        assert train("--resume") == 1
    assert "another run is writing" in capsys.readouterr().err
    assert contents == {path: path.read_bytes() for path in contents}

    for lost, message in [
        (CHECKPOINT, "no checkpoint.safetensors"),
        ("run/config.toml", "holds a run"),
    ]:
        Path(lost).unlink()
        assert train("--resume") == 1
        assert message in capsys.readouterr().err


def test_a_finished_run_can_be_made_longer(train, tmp_path):
    assert train() == train("--resume", "--steps=4", "--micro-batch-size=2") == 0
    assert [row["step"] for row in metrics_of(tmp_path / "run")] == [1, 2, 3, 4]


def test_from_python(tmp_path, device):
    model, settings = toys.model(0.2).to(device), {"steps": 4, "learning_rate": 0.01}
    first, second = (trainer_of(copy.deepcopy(model), **settings) for _ in range(2))
    steps = first.train(PROMPTS)
    next(steps)
    first.save(tmp_path / "new" / "state")
    second.load(str(tmp_path / "new" / "state"))
    assert second.step == 1
    exact = device.type == "cpu"  # Some of torch's CUDA gradients use atomics.
    for found, wanted in zip(second.train(PROMPTS), steps, strict=True):
        assert found == (wanted if exact else pytest.approx(wanted, rel=1e-2, abs=1e-3))


def test_what_cannot_be_loaded_changes_nothing(tmp_path):
    model, path = toys.model(), tmp_path / "state"
    trained = trainer_of(copy.deepcopy(model), steps=1)
    list(trained.train(PROMPTS))
    trained.save(path)
    (tmp_path / "half").write_bytes(path.read_bytes()[:-100])
    state = json.loads(safe_open(path, "pt").metadata()["rlhf_ext"]) | {"format": 3}
    save_file(load_file(path), tmp_path / "later", {"rlhf_ext": json.dumps(state)})
    save_file(load_file(path), tmp_path / "bare")
    frozen = copy.deepcopy(model)
    frozen.transformer.wpe.requires_grad_(False)
    for trainer, name, message in [
        (trainer_of(trained._models.policy.model), "state", "built on the starting model"),
        (trainer_of(model, batch_size=8), "state", "batch_size must stay 32"),
        (trainer_of(frozen), "state", "other weights than this model does: model.transformer.wpe"),
        (trainer_of(model), "half", "not a whole checkpoint"),
        (trainer_of(model), "later", "format version 3"),
        (trainer_of(model), "bare", "not a checkpoint of rlhf_ext"),
    ]:
        before = weights_of(trainer)
        with pytest.raises(ValueError, match=message):
            trainer.load(tmp_path / name)
        torch.testing.assert_close(weights_of(trainer), before, rtol=0, atol=0)


def test_half_an_update_is_not_saved(tmp_path):
    trainer = trainer_of()
    spoil_second_gradient(trainer)
    with pytest.raises(FloatingPointError, match="gradient"):
        trainer.update(trainer.rollout(PROMPTS))
    assert all(weight.isfinite().all() for weight in weights_of(trainer).values())
    with pytest.raises(RuntimeError, match="failed halfway"):
        trainer.save(tmp_path / "state")


@pytest.mark.parametrize("sample", ["run_v1", "run_v2", "run_v4", "run_v5"])
def test_a_stored_run_resumes(tmp_path, monkeypatch, sample):
    monkeypatch.chdir(shutil.copytree(STORED / sample, tmp_path / "stored"))
    assert main(["report", "run"]) == 0
    assert main(["train", "--out=run", "--resume"]) == 0
    wanted = metrics_of(Path("unbroken"))
    assert metrics_of(Path("run")) == [
        row | {key: pytest.approx(value, rel=1e-3, abs=1e-5) for key, value in then.items()}
        for row, then in zip(metrics_of(Path("run")), wanted, strict=True)
    ]
