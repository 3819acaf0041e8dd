"""People label, take back and relabel while a run is killed and resumed, and nothing changes."""

import contextlib
import json
import os
import random
import signal
import sys
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlhf_ext._cli import main
from rlhf_ext._errors import UserValueError
from rlhf_ext.feedback import _labelers, _reward
from rlhf_ext.feedback._labels import Store
from rlhf_ext.train import PPOTrainer
from tests.feedback.helpers import summary_of
from tests.launching import run_on_cpu
from tests.runs.killing import forked
from tests.train import toys


def people(seed, folder, kill_at):
    """Makes two people act at each moment of a run: in a wait, in a fit, and in a step.

    They act once at each, whether or not the run repeats it. Their own notes are in a file, as a
    kill ends this process. At the moments `kill_at`, it comes just after they have acted.
    """
    notes_file = folder.with_suffix(".json")

    def act(moment):
        notes = (
            json.loads(notes_file.read_text()) if notes_file.exists() else {"seen": [], "stand": {}}
        )
        if moment in notes["seen"]:
            return
        store, chance, stand = Store(folder), random.Random(f"{seed} {moment}"), notes["stand"]
        for _ in range(chance.randint(2, 6)):
            name = chance.choice(["Ann", "ann", "Bo"])
            own = sorted(key for key in stand if key.endswith(name.lower()))
            if own and chance.random() < (0.2 if moment.startswith("wait") else 0.6):
                key = chance.choice(own)
                with contextlib.suppress(UserValueError):  # It may be too late.
                    store.undo(int(key.split()[0]), name)
                    del stand[key]
            elif query := store.next_for(name)[0]:
                best = stand[f"{query.id} {name.lower()}"] = chance.choice(
                    [0, 1, 2, 3] * 3 + [None]
                )
                store.answer(query.id, "person", name, best)
        notes["seen"].append(moment)
        notes_file.write_text(json.dumps(notes))
        if len(notes["seen"]) in kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def waits(_):
        seen = json.loads(notes_file.read_text())["seen"] if notes_file.exists() else []
        act(f"wait {len(seen)}")

    fit, update = _reward.fit, PPOTrainer.update
    _labelers.time = types.SimpleNamespace(sleep=waits)
    _reward.fit = lambda model, data, *rest: act(f"fit {data.training}") or fit(model, data, *rest)
    PPOTrainer.update = lambda self, rollout: act(f"step {self.step}") or update(self, rollout)


def both_runs(seed, folder):
    flags = [flag for flag in toys.flags(folder) if not flag.startswith("--reward")]
    flags += ["--labeler=people", "--total-labels=20", "--initial-labels=8", "--label-lookahead=3"]
    flags += ["--steps=5", "--save-every=3", "--repeat-share=0.3", "--validation-share=0.4"]
    flags += ["--reward-learning-rate=0.01", "--reward-normalization-samples=8", "--resume"]

    def run(name, kill_at):
        return forked(
            [*flags, f"--out={folder / name}"], lambda: people(seed, folder / name, kill_at)
        )

    assert run("unbroken", ()) == 0
    moments = json.loads((folder / "unbroken.json").read_text())["seen"]
    chance, kill_at = random.Random(seed), set()
    for kind in ("wait", "fit", "step"):
        kill_at |= {*chance.sample([n for n, x in enumerate(moments, 1) if x.startswith(kind)], 2)}
    assert [run("killed", kill_at) for _ in range(7)] == [-signal.SIGKILL] * 6 + [0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_killed_run_ends_as_an_unbroken_one_on_the_same_events(tmp_path, seed):
    done = run_on_cpu("tests.feedback.test_replay", seed, tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    assert toys.metrics_of(killed) == toys.metrics_of(unbroken)
    assert (
        summary_of(killed / "reward")["last_event"] == summary_of(unbroken / "reward")["last_event"]
    )
    for name in ("reward/model/model.safetensors", "model/model.safetensors"):
        torch.testing.assert_close(
            load_file(killed / name), load_file(unbroken / name), rtol=0, atol=0
        )

    assert main(["label", str(killed), f"--export={tmp_path}/labels.json"]) == 0
    rows = json.loads((tmp_path / "labels.json").read_text())
    stand = json.loads((tmp_path / "killed.json").read_text())["stand"]
    exported = sorted((f"{row['query_id']} {row['labeler'].lower()}", row["best"]) for row in rows)
    assert exported == sorted(pair for pair in stand.items() if pair[1] is not None)
    with Store(killed)._open() as db:
        assert db.execute("SELECT count(takes_back) FROM events").fetchone()[0] > 5


if __name__ == "__main__":
    torch.set_num_threads(1)
    both_runs(int(sys.argv[1]), Path(sys.argv[2]))
