"""Logs each step's metrics: to the run's folder, and to TensorBoard or Weights & Biases."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rlhf_ext._errors import UserValueError
from rlhf_ext._runs._folder import append_metrics, keep_metrics
from rlhf_ext._runs._run import Run


def check_trackers_installed(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise UserValueError(f"--log-with {name} needs a package: run pip install {name}")


@contextlib.contextmanager
def _tracking(
    names: Sequence[str], out: Path, run_id: str, first_step: int, config: dict[str, Any]
) -> Iterator[Callable[[dict[str, float]], None]]:
    """Gives a function that logs through Accelerate's trackers. A resumed run keeps its charts."""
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
                raise UserValueError(f"could not start {name}: {error}") from error
            stack.callback(tracker.finish)
            trackers.append(tracker)
        yield log


@contextlib.contextmanager
def metrics_log(
    run: Run, trackers: Sequence[str], step: int
) -> Iterator[Callable[[dict[str, float]], None]]:
    """Gives a function, for all ranks to call, that logs each step after `step`."""
    ranks = run.ranks
    with contextlib.ExitStack() as stack:
        ranks.on_main(lambda: keep_metrics(run.out, step))
        with ranks.together():
            described = run.facts["id"], step + 1, run.settings.in_use()
            own = trackers if ranks.is_main else ()
            track = stack.enter_context(_tracking(own, run.out, *described))

        def write(metrics: dict[str, float]) -> None:
            append_metrics(run.out, metrics)
            track(metrics)

        yield lambda metrics: ranks.on_main(lambda: write(metrics))
