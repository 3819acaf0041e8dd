"""Checks the contenders of one workload, and then times them in turns."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._bench.clocks import Clock
from rlhf_ext._bench.contenders import FLOOR, OURS, Contender, floor
from rlhf_ext._bench.expected import expected_results
from rlhf_ext._bench.memory import peak_memory
from rlhf_ext._bench.workloads import LINEAR, Inputs, Results

_FEWEST_TURNS = 3


@dataclasses.dataclass
class _Runner:
    """A contender, and its times so far."""

    contender: Contender
    expected: float  # A rough estimate of the seconds per call.
    turns: int
    whole_call: list[float] = dataclasses.field(default_factory=list)
    on_device: list[float] = dataclasses.field(default_factory=list)


class WrongResultError(ArithmeticError):
    """An op of ours differs from its reference, so its time would mean nothing."""


class Timing:
    """Times the contenders of one workload, of which the first is rlhf_ext.

    Each gets about `seconds`, in at most `rounds` turns that alternate with the others'.
    """

    def __init__(
        self, inputs: Inputs, contenders: Sequence[Contender], seconds: float, rounds: int
    ) -> None:
        self._inputs, self._rounds, self._round = inputs, rounds, 0
        self._clock = Clock(inputs.device)
        wanted = expected_results(inputs)
        self._bytes = sum(x.nbytes for x in (*inputs.args, *wanted))
        self.left_out: dict[str, str] = {}
        self._runners = []
        for contender in filter(None, [*contenders, floor(inputs, wanted)]):
            if problem := self._problem(contender, wanted):
                if contender.name == OURS:
                    raise WrongResultError(f"rlhf_ext on {inputs.workload}: {problem}")
                self.left_out[contender.name] = problem
                continue
            expected = self._clock.once(contender.call)
            if expected < seconds / rounds:
                expected = min(self._clock.once(contender.call) for _ in range(3))
            turns = min(max(int(seconds / expected), _FEWEST_TURNS), rounds)
            self._runners.append(_Runner(contender, expected, turns))

    def _problem(self, contender: Contender, wanted: Results) -> str | None:
        try:
            returned = contender.call()
        except Exception as error:
            if contender.name == OURS:
                raise
            # Out of memory, say, or torch.compile with no compiler. The others can still run.
            return f"{type(error).__name__}: {error}".splitlines()[0][:200]
        if contender.name == FLOOR:
            return None
        found = contender.read(returned)
        pairs = [(x, y) for x, y in zip(found, wanted, strict=True) if x is not None]
        for x, y in pairs:
            if not (off := _error(x, y)) <= self._tolerance(y if contender.name == OURS else x, y):
                return f"wrong result, by {off:.2g} of the largest value"
        return None if pairs else "no result"

    def _tolerance(self, *results: Tensor) -> float:
        """The relative error allowed: enough for any summation order, or 16-bit rounding.

        A result may be in 16 bits, and so may the matrix product of a linear op.
        """
        product = self._inputs.args[: self._inputs.workload.op in LINEAR]
        if not results[-1].is_floating_point():
            return 0
        return max(2e-4, *(4 * torch.finfo(x.dtype).eps for x in (*results, *product)))

    def run(self) -> None:
        """Runs all the rounds that are left."""
        while self._round < self._rounds:
            self._take_round()

    def turns_of_ours(self) -> int:
        """The number of turns in which rlhf_ext is timed."""
        return self._runners[0].turns

    def run_until_ours_has_run(self) -> None:
        """Runs rounds until rlhf_ext has had one more turn, if it has any left."""
        taken = len(self._runners[0].whole_call)
        while len(self._runners[0].whole_call) == taken < self._runners[0].turns:
            self._take_round()

    def _take_round(self) -> None:
        self._round += 1
        # rlhf_ext comes last, so that a caller can time it once more while it is warm.
        for runner in reversed(self._runners):
            if len(runner.whole_call) * self._rounds >= self._round * runner.turns:
                continue
            call = runner.contender.call
            if (seconds := self._clock.on_device(call, runner.expected)) is not None:
                runner.on_device.append(seconds)
            runner.whole_call.append(self._clock.whole_call(call, runner.expected))

    def result(self) -> dict[str, Any]:
        """Measures peak memory, and returns all measurements as plain data.

        Memory comes last, as measuring it disturbs the heap.
        """
        measured = {}
        for runner in self._runners:
            with peak_memory(self._inputs.device) as peak:
                runner.contender.call()
            measured[runner.contender.name] = {
                "call_us": _quartiles(runner.whole_call),
                "device_us": _quartiles(runner.on_device),
                "turns": len(runner.whole_call),
                "peak_bytes": peak.bytes,
            }
        return {
            **dataclasses.asdict(self._inputs.workload),
            "bytes": self._bytes,
            "contenders": measured,
            "left_out": self.left_out,
        }


def _error(found: Tensor, wanted: Tensor) -> float:
    if found.shape != wanted.shape:
        return float("inf")
    # In blocks, as a gradient may be the largest tensor that fits.
    blocks = zip(*(x.detach().reshape(-1).split(1 << 26) for x in (found, wanted)), strict=True)
    errors = [(x.to(y.device) - y).abs_().max() for x, y in blocks]
    largest = max(abs(x.item()) for x in wanted.aminmax())
    return torch.stack(errors).max().item() / (largest or 1)


def _quartiles(seconds: list[float]) -> list[float] | None:
    """The three quartiles of the times, in microseconds. The second is the median."""
    if not seconds:
        return None
    cuts = statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else seconds * 3
    return [float(f"{cut * 1e6:.4g}") for cut in cuts]
