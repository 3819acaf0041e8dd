"""A run is not misled by its launcher, its file system or its reward."""

import concurrent.futures
import errno
import fcntl
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from safetensors.torch import load_file

from rlhf_ext._cli import main
from rlhf_ext._runs import Ranks, _launcher, checkpoint_step, is_running, stop_requests
from rlhf_ext._runs._locks import locked
from tests.feedback.helpers import write_rows
from tests.launching import run_command
from tests.runs.test_resuming import CHECKPOINT, assert_same_run
from tests.train import toys

FSDP_CONFIG = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
    "ACCELERATE_MIXED_PRECISION": "bf16",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4",
}


def configure(monkeypatch):
    for name, value in FSDP_CONFIG.items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
def test_accelerates_fsdp_config_leaves_no_rank_with_an_empty_reward(train, tmp_path, monkeypatch):
    judge = toys.save(tmp_path / "judge", toys.classifier(["negative", "positive"]))
    assert train(f"--reward={judge}", "--steps=1") == 0
    configure(monkeypatch)
    run_command("torchrun", "train", f"--config={tmp_path}/run/config.toml", f"--out={tmp_path}/2")
    (found,), (wanted,) = (toys.metrics_of(tmp_path / name) for name in ("2", "run"))
    assert found == pytest.approx(wanted, rel=1e-2, abs=1e-4)


def test_accelerates_config_does_not_reach_sft(train, monkeypatch):
    write_rows("d.jsonl", [{"prompt": p, "completion": "good"} for p in toys.PROMPTS * 6])
    usual = ["sft", "--data=d.jsonl", "--model=toy"]
    assert main([*usual, "--out=plain"]) == 0
    configure(monkeypatch)
    assert main([*usual, "--out=configured"]) == 0
    found, wanted = (load_file(f"{out}/model/model.safetensors") for out in ("configured", "plain"))
    assert all(found[name].equal(wanted[name]) for name in wanted)
    assert FSDP_CONFIG.items() <= os.environ.items()


def test_from_python_models_that_may_be_empty_are_refused(monkeypatch):
    configure(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(_launcher.distributed, "is_initialized", lambda: True)
        with pytest.raises(ValueError, match="fsdp_cpu_ram_efficient_loading must be off"):
            _launcher.load_in_all_ranks()
    _launcher.load_in_all_ranks()
    assert os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "false"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
@pytest.mark.mostly_slow
def test_a_file_system_without_locks_still_keeps_a_second_run_out(train, monkeypatch, capsys, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with locked(Path("run")):
        assert is_running(Path("run"))
        assert train() == 1
    assert "another run is writing" in capsys.readouterr().err
    assert not is_running(Path("run"))
    assert train() == 0


def on_the_fifth_call(monkeypatch, action):
    goodness, calls = toys.goodness, itertools.count(1)

    def reward(*texts):
        if next(calls) == 5:
            action()
        return goodness(*texts)

    monkeypatch.setattr(toys, "goodness", reward)


def test_a_reward_that_exits_is_an_error(train, monkeypatch, capsys):
    on_the_fifth_call(monkeypatch, lambda: sys.exit(0))
    assert train() == 1
    assert "the reward called sys.exit(0)" in capsys.readouterr().err
    assert checkpoint_step(CHECKPOINT) == 2
    Path("script.py").write_text("raise SystemExit")
    assert train("--reward=script.py:score", "--out=other") == 1
    assert "script.py:score: SystemExit" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"called sys\.exit"):
        toys.trainer_of(reward=lambda *_: sys.exit()).rollout(["a"])


def test_sigterm_ends_a_reward_that_hangs_and_saves(train, tmp_path, monkeypatch):
    assert train("--out=unbroken") == 0
    released = threading.Event()

    def hang():
        signal.raise_signal(signal.SIGTERM)
        with concurrent.futures.ThreadPoolExecutor() as pool:  # Leaving it hangs again.
            pool.submit(released.wait, 60).result()
        raise AssertionError("it was not interrupted")

    on_the_fifth_call(monkeypatch, hang)
    try:
        assert train() == 128 + signal.SIGTERM
    finally:
        released.set()
    assert checkpoint_step(CHECKPOINT) == 2
    assert train("--resume") == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_reward_can_end_its_own_workers():
    context = multiprocessing.get_context("fork")
    with stop_requests(Ranks()) as stop:
        started = context.Event()
        worker = context.Process(target=lambda: (started.set(), threading.Event().wait(20)))
        worker.start()
        started.wait()
        worker.terminate()
        worker.join()
        assert (worker.exitcode, stop()) == (128 + signal.SIGTERM, 0)
