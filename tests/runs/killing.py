"""Kills runs and resumes them, each in a fork so that torch is imported once.

python -m tests.runs.killing FOLDER STRIDE KIND
"""

import itertools
import os
import random
import resource
import signal
import sys
import time
import uuid
from pathlib import Path

import torch

from rlhf_ext._cli import main
from tests.feedback.helpers import preferences, write_rows
from tests.train import toys


def forked(flags, prepare=lambda: None, seconds=None):
    """The run's exit status, negative if a signal ended it."""
    if (child := os.fork()) == 0:
        status = 2
        try:
            sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
            prepare()
            status = main(flags)
        finally:
            os._exit(status)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die_at_file_operation(number, out):
    count = itertools.count()

    def hook(event, arguments):
        touches = event in ("open", "sqlite3.connect") or event.startswith(("os.", "shutil."))
        if touches and str(out) in repr(arguments) and next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def die_at_byte(size):
    """In the middle of the first write that takes a file past `size`, as suddenly as SIGKILL."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)


def flags_of(kind, folder):
    """The flags of a small run with several checkpoints, all but --out."""
    command, model, prompts, _, *task = toys.flags(folder)
    pick, data = "--labeler=tests.feedback.helpers:pick", folder / "data.jsonl"
    write_rows(data, [row | {"completion": row["responses"][0]} for row in preferences(12)])
    train = [command, model, prompts, *task, "--steps=5", "--save-every=2"]
    saving = [model, "--batch-size=4", "--save-every=1", "--learning-rate=0.01"]
    return {
        "train": [*train, "--reward=tests.train.toys:noisy"],
        "online": [
            *(*train, pick, "--save-every=4", "--total-labels=12", "--label-lookahead=1"),
            *("--validation-share=0.5", "--repeat-share=0.2", "--reward-normalization-samples=8"),
        ],
        "train-reward": [
            kind,
            *saving,
            f"--labels={data}",
            "--stop-strings=.",
            "--normalization-samples=8",
        ],
        "sft": [kind, *saving, f"--data={data}"],
        "evaluate": [
            *(
                kind,
                model,
                f"--against={toys.save(folder / 'other')}",
                prompts,
                pick,
                "--queries=3",
            ),
            *("--reward=tests.train.toys:goodness", "--stop-strings=.", "--frontier-prompts=0"),
        ],
    }[kind]


def run_all(folder, stride, kind):
    torch.set_num_threads(1)  # A fork does not get its parent's threads.
    torch.manual_seed(0)
    uuid.uuid4 = lambda: uuid.UUID(int=0)  # Some files hold the run's id.
    usual = flags_of(kind, folder)

    def flags(name):
        return [*usual, f"--out={folder / 'runs' / name}", "--resume"]

    assert main(flags("unbroken")) == 0
    start = time.monotonic()
    assert forked(flags("timed")) == 0
    whole = time.monotonic() - start

    for number in itertools.count(0, stride):
        name = f"operation-{number}"
        status = forked(flags(name), lambda: die_at_file_operation(number, folder / "runs"))  # noqa: B023
        if status == 0:
            break
        assert status == -signal.SIGKILL
        if (folder / "runs" / name / "checkpoint.safetensors").exists():
            # And once more, while that checkpoint is being replaced.
            assert forked(flags(name), lambda: die_at_byte(40_000)) in (0, -signal.SIGXFSZ)
        assert forked(flags(name)) == 0, name

    # Each kind writes a larger file: weights, or the labels' database.
    size = 40_000 if kind == "train" else 10_000
    assert forked(flags("mid-write"), lambda: die_at_byte(size)) == -signal.SIGXFSZ
    assert forked(flags("mid-write")) == 0
    chance = random.Random(0)
    for number in range(30 // stride):
        for _ in range(3):
            forked(flags(f"clock-{number}"), seconds=chance.uniform(0, whole))
        assert forked(flags(f"clock-{number}")) == 0


if __name__ == "__main__":
    run_all(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
