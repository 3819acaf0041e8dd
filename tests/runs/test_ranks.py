"""No process is left waiting, or gives up too soon: over gloo on CPU, and over NCCL on a GPU."""

import pytest

from tests.launching import launch
from tests.train import toys

pytestmark = pytest.mark.slow


@pytest.fixture
def train_with(tmp_path, device):
    def run(mishap):
        flags = [*toys.flags(tmp_path), f"--out={tmp_path}/run"]
        done = launch("fork", "tests.runs.mishaps", mishap, *flags, device=device.type)
        assert done.returncode == 0, done.stderr
        assert f"on {device.type}." in done.stdout
        return done

    return run


def test_a_slow_first_rank_is_waited_for(train_with, tmp_path):
    done = train_with("slow_save")
    assert done.stdout.count("returned 0") == 2, done.stderr
    assert done.stdout.count("has a group at exit: False") == 2
    assert len(toys.metrics_of(tmp_path / "run")) == 3


def test_one_rank_out_of_memory_stops_both_and_saves_the_last_step(train_with):
    done = train_with("out_of_memory_in_backward")
    assert done.stdout.count("returned 1") == 2, done.stderr
    assert "process 1 stopped: no room" in done.stderr
    assert "lower --micro-batch-size" in done.stderr
    assert "The model after step 1 is in" in done.stdout
    assert done.stdout.count("has a group at exit: False") == 2


def test_a_rank_that_leaves_alone_is_noticed(train_with):
    done = train_with("an_error_in_one_rank_alone")
    assert "rank 1 returned 1" in done.stdout
    assert "rank 0 lost the other" in done.stdout
