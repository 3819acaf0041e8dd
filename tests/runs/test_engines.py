"""Whole runs in two processes, under DDP and under FSDP2."""

import os
import shutil
import signal
import sys

import pytest
from safetensors.torch import load_file

from rlhf_ext._cli import main
from rlhf_ext._runs import checkpoint_step
from rlhf_ext.train import PPOTrainer
from tests.batches import assert_within
from tests.launching import launch, run_command
from tests.runs.test_resuming import assert_same_run
from tests.train import toys

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("engine", ["--no-fsdp", "--fsdp"])
def test_killed_and_resumed(tmp_path, engine):
    usual = [*toys.flags(tmp_path), engine, "--steps=4", "--save-every=2", "--micro-batch-size=2"]
    unbroken, killed, alone = (tmp_path / name for name in ("unbroken", "killed", "alone"))
    run_command("fork", *usual, f"--out={unbroken}")
    assert launch("fork", __name__, *usual, f"--out={killed}").returncode
    assert checkpoint_step(killed / "checkpoint.safetensors") == 2
    shutil.copytree(killed, alone)

    run_command("fork", "train", f"--out={killed}", "--resume")
    assert_same_run(killed, unbroken)

    assert main(["train", f"--out={alone}", "--resume", "--no-fsdp"]) == 0
    assert toys.metrics_of(alone) == [
        pytest.approx(row, rel=1e-2, abs=1e-4) for row in toys.metrics_of(unbroken)
    ]


def test_a_run_of_one_process_goes_on_sharded_with_labels_and_adapters(tmp_path):
    usual = [flag for flag in toys.flags(tmp_path) if not flag.startswith("--reward")]
    labels = ["--labeler=tests.feedback.helpers:pick", "--total-labels=16", "--initial-labels=16"]
    usual += [*labels, "--reward-normalization-samples=16", "--reward-lora-rank=2", "--lora-rank=2"]
    alone, sharded = tmp_path / "alone", tmp_path / "sharded"
    assert main([*usual, "--steps=1", f"--out={alone}"]) == 0
    shutil.copytree(alone, sharded)
    assert main(["train", f"--out={alone}", "--resume", "--steps=2"]) == 0
    run_command("fork", "train", f"--out={sharded}", "--resume", "--steps=2", "--fsdp")
    found, wanted = (load_file(out / "model/adapter_model.safetensors") for out in (sharded, alone))
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert_within(found[name], wanted[name], 1e-4)


if __name__ == "__main__":
    update = PPOTrainer.update

    def dying(self, rollout):
        if self.step == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return update(self, rollout)

    PPOTrainer.update = dying
    main(sys.argv[1:])
