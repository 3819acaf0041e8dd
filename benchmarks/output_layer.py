"""The output layer with backward, beside the unfused one and the fused layers of other packages."""

import argparse
import functools
import importlib.metadata
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import layers
from benchmarks.recording import DEVICE, MB, machine
from benchmarks.shares import now
from benchmarks.suite import GPT2, QWEN
from rlhf_ext._bench import results
from rlhf_ext._bench.contenders import EAGER, OURS
from rlhf_ext._bench.memory import peak_memory

FROZEN, TRAINED = "frozen weight", "trained weight"
HALF, SUPPORT = "trained, half the upstream gradients 0", "trained, a support of 8"
CASES = [FROZEN, TRAINED, HALF, SUPPORT]
CASES += [f"{kind}, {weight}" for kind in layers.BETAS for weight in (FROZEN, TRAINED)]
SLOW = 3  # One that takes this many times as long as ours is timed only once.
Runs = dict[str, Callable[[], list[Tensor]]]


def runs_of(case: str, shape: list[int], dtype: torch.dtype) -> tuple[Runs, int]:
    """Each contender's forward and backward, and the bytes of the gradients."""
    count, width, size = shape
    torch.manual_seed(0)

    def draw_layer() -> tuple[Tensor, Tensor]:
        hidden, weight = (
            torch.randn(rows, width, dtype=dtype, device=DEVICE) for rows in (count, size)
        )
        return hidden, weight.mul_(3 / width**0.5)

    student, kind = draw_layer(), case.partition(",")[0]
    trained = [x.requires_grad_() for x in student[: 1 if case.endswith(FROZEN) else 2]]
    if kind in layers.BETAS:
        contenders, upstream = layers.of_divergences(), None
        given, options = (*student, *draw_layer()), {"kind": kind}
    else:
        contenders, upstream = (
            layers.of_logprobs(case == SUPPORT),
            torch.randn(count, device=DEVICE),
        )
        upstream[torch.randperm(count)[: count // 2 * (case == HALF)]] = 0
        tokens = torch.randint(size, (count,), device=DEVICE)
        support = (tokens[:, None] + size // 8 * torch.arange(8, device=DEVICE)) % size
        given, options = (*student, tokens, support if case == SUPPORT else None), {}

    def run(layer: Callable[..., Tensor]) -> list[Tensor]:
        result = layer(*given, **options).float()
        return [result.detach(), *torch.autograd.grad(result, trained, upstream)]

    runs: Runs = {name: functools.partial(run, layer) for name, layer in contenders.items()}
    return runs, sum(x.nbytes for x in trained)


def agreeing(case: str, runs: Runs, dtype: torch.dtype) -> Runs:
    """Those that give the unfused layer's results. This also warms them up."""
    expected, found = runs[EAGER](), {}
    for name, run in runs.items():
        try:
            for x, y in zip(expected if name == EAGER else run(), expected, strict=True):
                error = float((x - y).norm() / y.norm())
                if not error < max(1e-4, 4 * torch.finfo(dtype).eps):
                    raise ValueError(f"it is off by {error:.1e}")
            found[name] = run
        except Exception as error:
            if name == OURS:
                raise
            # A peer may have no kernel for this card, or have changed its interface.
            print(f"{case:<42}{name:<22}left out: {error!r:.100}")
    return found


def measured_in_turns(
    case: str, runs: Runs, unseen: int, dtype: torch.dtype, rounds: int, slow: float = SLOW
) -> dict[str, dict[str, Any]]:
    """Each contender's times, and its peak memory less `unseen` bytes."""
    runs = agreeing(case, runs, dtype)
    measured: dict[str, dict[str, Any]] = {name: {"seconds": []} for name in runs}
    ours = measured[OURS]["seconds"]
    for _ in range(rounds):
        for name, run in runs.items():
            if (seconds := measured[name]["seconds"]) and seconds[0] > slow * ours[0]:
                continue
            with peak_memory(DEVICE) as peak:
                began = now()
                run()
                seconds.append(round(now() - began, 5))
            measured[name]["peak_mb"] = round(max((peak.bytes or 0) - unseen, 0) / MB)
    return measured


def measure(case: str, shape: list[int], dtype: torch.dtype, rounds: int) -> dict[str, Any]:
    measured = measured_in_turns(case, *runs_of(case, shape, dtype), dtype, rounds)
    return {"case": case, "shape": shape, "dtype": str(dtype)[6:], "contenders": measured}


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [8192, 4096, QWEN] if on_gpu else [2048, 768, GPT2]
    parser.add_argument("--shape", type=int, nargs=3, default=usual, metavar=("N", "H", "V"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose names hold it")
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()

    described, rows = machine(), []
    for name, package in layers.PACKAGES.items():
        if layers.installed(name):
            described["versions"][package] = importlib.metadata.version(package)
        else:
            print(f"{name} is not installed")
    for case in (case for case in CASES if args.only in case):
        dtype = torch.bfloat16 if on_gpu else torch.float32
        rows.append(measure(case, args.shape, dtype, args.rounds))
        for name, own in rows[-1]["contenders"].items():
            seconds = statistics.median(own["seconds"])
            print(f"{case:<42}{name:<22}{seconds:9.4f} s{own['peak_mb']:8,} MB", flush=True)
        if args.results:
            results.write(args.results, described, rows)


if __name__ == "__main__":
    main()
