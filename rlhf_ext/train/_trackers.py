"""TensorBoard and Weights & Biases, through Accelerate's trackers."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise ValueError(f"--log-with {name} needs a package: run pip install {name}")


@contextlib.contextmanager
def tracking(
    names: Sequence[str], out: Path, run_id: str, first_step: int, config: dict[str, Any]
) -> Iterator[Callable[[dict[str, float]], None]]:
    """For the first rank. A resumed run goes on in the same charts."""
    trackers: list[Any] = []

    def log(metrics: dict[str, float]) -> None:
        for tracker in trackers:
            tracker.log(metrics, step=int(metrics["step"]))

    with contextlib.ExitStack() as stack:
        for name in dict.fromkeys(names):
            from accelerate import PartialState
            from accelerate.tracking import TensorBoardTracker, WandBTracker

            PartialState()  # The trackers ask it which process they are in.
            if name == "tensorboard":
                tracker = TensorBoardTracker(name, out, purge_step=first_step)
            else:
                project = os.environ.get("WANDB_PROJECT", "rlhf_ext")
                options = {"id": run_id, "resume": "allow", "dir": out, "config": config}
                tracker = WandBTracker(project, name=out.resolve().name, **options)
            try:
                tracker.start()
            except Exception as error:
                raise ValueError(f"could not start {name}: {error}") from error
            stack.callback(tracker.finish)
            trackers.append(tracker)
        yield log
