"""Every command, killed and resumed, leaves what an unbroken run leaves."""

import os

import pytest
from safetensors.torch import load_file

from rlhf_ext.feedback._labels import Store
from tests.launching import run_on_cpu
from tests.train.toys import metrics_of


def contents(out):
    """Each file's contents, but for timings."""
    readers = {
        "metrics.jsonl": lambda _: metrics_of(out),
        "labels.db": lambda _: Store(out).answers(),
        "checkpoint.safetensors": lambda p: {k: x.tolist() for k, x in load_file(p).items()},
    }
    files = (path for path in out.rglob("*") if path.is_file())
    return {
        str(path.relative_to(out)): readers.get(path.name, type(path).read_bytes)(path)
        for path in files
    }


SWEEPS = [("train", 5), ("online", 23), ("train-reward", 9), ("sft", 13), ("evaluate", 7)]


@pytest.mark.parametrize(
    ("kind", "stride"), [("train", 17), *(pytest.param(*x, marks=pytest.mark.slow) for x in SWEEPS)]
)
def test_killed_at_any_moment(tmp_path, kind, stride):
    usual, stride = stride, os.environ.get("RLHF_EXT_KILL_STRIDE", str(stride))
    done = run_on_cpu("tests.runs.killing", tmp_path, stride, kind, timeout=3000)
    assert done.returncode == 0, done.stderr[-3000:]
    runs, expected = list((tmp_path / "runs").iterdir()), contents(tmp_path / "runs" / "unbroken")
    assert len(runs) > {("train", 5): 20, ("train", 17): 6}.get((kind, usual), 10)
    if kind in ("train", "online"):
        assert len(expected["metrics.jsonl"]) == 5
    assert len(expected) > 3
    for out in runs:
        found = contents(out)
        differing = [name for name in found | expected if found.get(name) != expected.get(name)]
        assert not differing, out.name
