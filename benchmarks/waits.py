"""Counts how often each op makes the host wait for the GPU, by torch's sync-debug mode."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch

import rlhf_ext
from benchmarks.recording import DEVICE
from rlhf_ext._bench import DIFFERENTIABLE, LINEAR, OPS, Inputs, Workload


@contextlib.contextmanager
def counting_waits() -> Iterator[Callable[[], int]]:
    """Gives a function that returns the number of waits so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def count() -> int:
            return sum("called a synchronizing" in str(one.message) for one in caught)

        torch.cuda.set_sync_debug_mode("warn")
        try:
            torch.ones(1, device=DEVICE).item()
            if not count():
                raise SystemExit("this torch reports no waits, not even that of item()")
            yield count
        finally:
            torch.cuda.set_sync_debug_mode("default")


def waits_of(op: str, **options: bool) -> int:
    """The waits in one call of `op`, with backward if it has one."""
    shape = (136, 64, 1001) if op in LINEAR else (64, 1001)
    inputs = Inputs(Workload(op, shape, backward=op in DIFFERENTIABLE), DEVICE)
    function = functools.partial(getattr(rlhf_ext, op), **options)
    inputs.run(function)  # Loading a kernel may wait, once.
    with counting_waits() as count:
        start = count()
        inputs.run(function)
        return count() - start


def main() -> None:
    found = {op: waits_of(op) for op in OPS}
    allowed = {op: waits_of(op, allow_sync=True) for op in LINEAR}
    waiting = {op: count for op, count in found.items() if count}
    print(f"{len(OPS) - len(waiting)} of {len(OPS)} ops never wait.", *waiting.items())
    print("With allow_sync, which may wait twice:", *allowed.items())
    if waiting or max(allowed.values()) > 2:
        raise SystemExit("an op waits more often than the docs say")


if __name__ == "__main__":
    main()
