"""Times the contenders of each entry of the suite.

pytest-benchmark drives the rounds. Its own statistics, for `--benchmark-compare`, are of single
calls of rlhf_ext; all contenders take their turns in the set-up before each of those.
"""

import copy
import dataclasses
import statistics

import pytest
import torch

import rlhf_ext
from benchmarks import peers, suite
from benchmarks.recording import DEVICE
from rlhf_ext._bench import Timing
from rlhf_ext._bench.clocks import Clock
from rlhf_ext._bench.contenders import COMPILED, OURS, built_in, running
from rlhf_ext._bench.workloads import LINEAR, Inputs

ON_GPU = DEVICE.type == "cuda"
SECONDS, ROUNDS = (0.1, 15) if ON_GPU else (1.5, 100)


def name_of(entry):
    return f"{entry.table}-{entry.workload}".replace(", ", "-").replace(",", "").replace(" ", "")


def widened(inputs):
    wide = copy.copy(inputs)
    *tensors, mask = (x.detach() for x in inputs.args)
    wide.args = (*(x.float() if x.is_floating_point() else x for x in tensors), mask.bool())
    wide.trained = [x.requires_grad_() for x in wide.args[: len(inputs.trained)]]
    return wide


def copy_time(size):
    """Microseconds on the device for a copy that reads and writes `size` bytes in all."""
    source = torch.randn(size // 8, device=DEVICE)
    target, clock = torch.empty_like(source), Clock(DEVICE)
    seconds = [clock.on_device(lambda: target.copy_(source), 1e-4) for _ in range(ROUNDS)]
    return round(1e6 * statistics.median(filter(None, seconds)), 2)


@pytest.mark.parametrize("entry", list(suite.on_gpu() if ON_GPU else suite.on_cpu()), ids=name_of)
def test_speed(benchmark, record, entry):
    table, workload, rivals = entry
    if benchmark.disabled:  # Only to see that every contender runs, and is right.
        workload = dataclasses.replace(workload, shape=tuple(min(n, 96) for n in workload.shape))
    inputs = Inputs(workload, DEVICE)
    compiled = COMPILED in rivals and not benchmark.disabled
    contenders = [c for c in built_in(inputs, compiled) if c.name in (OURS, *rivals)]
    if suite.FLOAT32 in rivals:
        contenders.append(running(suite.FLOAT32, getattr(rlhf_ext, workload.op), widened(inputs)))
    if suite.PEERS in rivals:
        contenders += peers.contenders(inputs)
    timing = Timing(
        inputs, contenders, SECONDS * (20 if workload.op in LINEAR and not ON_GPU else 1), ROUNDS
    )
    if benchmark.disabled:
        assert timing.left_out == {}
        benchmark(contenders[0].call)
        return

    def ours():
        contenders[0].call()
        if ON_GPU:
            torch.cuda.synchronize()

    benchmark.group = table
    benchmark.pedantic(ours, setup=timing.run_until_ours_has_run, rounds=timing.turns_of_ours())
    timing.run()
    result = {"table": table, **timing.result()}
    if ON_GPU and workload.op not in LINEAR:
        result["copy_us"] = copy_time(result["bytes"])
    record(result)
