"""The built-in contenders: ways to compute a workload that need nothing but torch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from rlhf_ext import _backend
from rlhf_ext._bench import chunked, eager
from rlhf_ext._bench.workloads import LINEAR, OVER_BUFFERS, SCANS, Inputs, Results

# The contenders' names, as stored in results. "floor" is torch copying and summing as many bytes as
# the op must move.
OURS, EAGER, CHUNKED, COMPILED, FLOOR = "rlhf_ext", "eager", "chunked", "torch.compile", "floor"


@dataclasses.dataclass
class Contender:
    """One way to compute a workload, to be timed beside the others."""

    name: str
    call: Callable[[], Any]  # This alone is timed.
    # Converts what `call` returned to the op's results, with None for each that it lacks.
    read: Callable[[Any], tuple[Tensor | None, ...]] = tuple


def running(name: str, function: Callable[..., Any], inputs: Inputs) -> Contender:
    """Makes a contender from a function that has the op's own signature."""
    return Contender(name, lambda: inputs.run(function))


def built_in(inputs: Inputs, compiled: bool) -> list[Contender]:
    """The contenders for `inputs`: ours, eager, and where they apply chunked and torch.compile."""
    op = inputs.workload.op
    plain = getattr(eager, op, None) or getattr(rlhf_ext.reference, op)
    functions = {OURS: getattr(rlhf_ext, op), EAGER: plain}
    if op in SCANS and not (inputs.workload.holes or inputs.workload.backward):
        functions[CHUNKED] = getattr(chunked, op)
    # Tracing a Python loop over time would unroll it, and take hours.
    traceable = functions.get(CHUNKED) if op in SCANS else functions[EAGER]
    if compiled and traceable:
        torch.compiler.reset()
        functions[COMPILED] = torch.compile(traceable, dynamic=False, fullgraph=True)
    return [running(name, function, inputs) for name, function in functions.items()]


def floor(inputs: Inputs, results: Results) -> Contender | None:
    """Makes the "floor" contender: torch copying and summing as many bytes as the op must move.

    It copies a full-size input for each full-size result, and sums the other inputs. The copies are
    new tensors, allocated as the op's results are.
    """
    if inputs.workload.op in (*LINEAR, "group_advantages"):
        return None  # These are bound by arithmetic or by the call, not by memory.
    shape = inputs.workload.shape
    sources = [x.detach() for x in inputs.args if x.shape == shape]
    if inputs.workload.op in OVER_BUFFERS:
        sources = sources if inputs.workload.op == "reverse_scan" else sources[:-2]
    elif inputs.args[-1].shape == shape:
        sources = sources[:-1]  # Flags are left out, which only lowers the floor.
    dtypes = [x.dtype for x in results if x.shape == shape]
    copied, summed = list(zip(sources, dtypes, strict=False)), sources[len(dtypes) :]
    return Contender(
        FLOOR,
        lambda: (
            [_backend.empty(x, x.shape, dtype).copy_(x) for x, dtype in copied],
            [x.sum() for x in summed],
        ),
    )
