"""`make gpu-check`: builds for the GPU at hand, then tests and times the kernels and the trainer.

It uses the installed torch and needs no network. The most valuable stages come first, and all
output is written as it arrives, so a run that is cut short keeps what it has found.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = sys.executable
PYTEST = (PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short")
ON_GPU = (*PYTEST, "-m", "gpu and not download")
TAIL_LINES = 30
GRACE_SECONDS = 8


@dataclass(frozen=True)
class Step:
    """One command. The steps of a stage run side by side."""

    name: str
    seconds: int
    command: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)
    quiet: bool = True  # Whether its output goes to the log alone.


def stages(out: Path) -> dict[str, list[Step]]:
    """All stages after the build, in their order."""
    # Each worker holds a CUDA context and a few hundred MB of tensors.
    workers = min(len(os.sched_getaffinity(0)), 12)
    one_thread = {"OMP_NUM_THREADS": "1"}

    def timing(name: str, seconds: int, selection: str, file: str) -> list[Step]:
        command = (*PYTEST, "benchmarks", "-k", selection, "--results", f"{out}/{file}-cuda.json")
        return [Step(name, seconds, command)]

    def module(name: str, seconds: int, program: str, file: str) -> list[Step]:
        command = (PYTHON, "-m", program, "--results", f"{out}/{file}-cuda.json")
        return [Step(name, seconds, command)]

    def sanitizer(tool: str) -> Step:
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9"]
        command += ["--kernel-name", "kns=rlhf", *ON_GPU, "tests/test_gpu.py", "tests/ops"]
        command += ["-k", "every_path or every_skew or bad_offsets"]
        # Without torch's cache each tensor is its own allocation, so an overrun is out of bounds.
        return Step(tool, 120, command, one_thread | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    # The ignored tests use no GPU, and import packages that may be missing.
    tests = [*ON_GPU, "-n", str(workers), "-k", "not alone_on_the_card"]
    tests += [f"--ignore=tests/{folder}" for folder in ("feedback", "cli", "report", "data")]
    return {
        "smoke": [Step("smoke", 60, (*ON_GPU, "tests/test_gpu.py", "-k", "is_right"))],
        "headline": timing("headline", 120, "headline", "headline"),
        "tests": [Step("tests", 240, tests, one_thread)],
        "serial": [Step("serial", 90, (*ON_GPU, "tests/test_gpu.py", "-k", "alone_on_the_card"))],
        "sanitizers": [sanitizer(tool) for tool in ("memcheck", "racecheck", "synccheck")],
        "benchmarks": timing("benchmarks", 150, "not headline", "speed"),
        "memory": module("memory", 40, "benchmarks.memory", "memory"),
        "layer": [Step("layer", 60, (PYTHON, "-m", "benchmarks.output_layer"), quiet=False)],
        "train": module("train", 150, "benchmarks.offline", "step"),
    }


def one_op(op: str, flags: Sequence[str]) -> dict[str, list[Step]]:
    """The quick loop for tuning: checks one op on every path, and times it."""
    check = (*ON_GPU, "tests/test_gpu.py", "-k", f"{op} and (is_right or every_path)")
    bench = (PYTHON, "-m", "rlhf_ext", "bench", "--ops", op, *flags)
    return {"check": [Step("check", 60, check)], "time": [Step("time", 120, bench, quiet=False)]}


class Runner:
    """Runs steps, adding their output to log.txt and their outcome to summary.txt."""

    def __init__(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self._out, self._lock = out, threading.Lock()

    def write(self, file: str, line: str, show: bool) -> None:
        with self._lock, (self._out / file).open("a", encoding="utf-8") as stream:
            print(line, file=stream)
            if show:
                print(line, flush=True)

    def run(self, step: Step) -> bool:
        """Whether it passed. If not, the end of its output is printed."""
        began, lines = time.monotonic(), []
        self.write("log.txt", f"{step.name}| $ {' '.join(step.command)}", show=False)
        # SIGINT first, so that pytest still prints the failures it has seen.
        limit = ("timeout", "--signal=INT", f"--kill-after={GRACE_SECONDS}")
        with subprocess.Popen(
            [*limit, str(step.seconds), *step.command],
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | step.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                lines.append(f"{step.name}| {line.rstrip()}")
                self.write("log.txt", lines[-1], show=not step.quiet)
        status, seconds = process.returncode, time.monotonic() - began
        outcome = "passed" if status == 0 else f"FAILED with status {status}"
        if status != 0 and seconds >= step.seconds:
            outcome = "FAILED at its time limit"
        if status != 0 and step.quiet:
            print(*lines[-TAIL_LINES:], sep="\n")
        self.write("summary.txt", f"{step.name}: {outcome} in {seconds:.0f} s", show=True)
        return status == 0

    def run_stage(self, steps: Sequence[Step]) -> bool:
        with ThreadPoolExecutor(len(steps)) as pool:
            return all(list(pool.map(self.run, steps)))


def build_step() -> Step:
    """Builds for this card alone, with line numbers for the sanitizers' reports."""
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"gpu-check: the torch of {PYTHON} sees no GPU")
    settings = {
        "TORCH_CUDA_ARCH_LIST": "{}.{}".format(*torch.cuda.get_device_capability()),
        "NVCCFLAGS": f"-lineinfo {os.environ.get('NVCCFLAGS', '')}",
    }
    return Step("build", 400, (PYTHON, "setup.py", "build_ext", "--inplace"), settings)


def describe(runner: Runner) -> None:
    """Names the code, the card and the build in the summary."""
    sys.path.insert(0, str(ROOT))
    from benchmarks.recording import machine

    facts = machine()
    versions = ", ".join(f"{name} {number}" for name, number in facts["versions"].items())
    runner.write("summary.txt", f"{facts['gpu']}, commit {facts['commit']}: {versions}", show=True)


def main(argv: Sequence[str] | None = None) -> int:
    names = ["build", *stages(ROOT)]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("results", type=Path, help="the folder to write to")
    parser.add_argument("--stages", nargs="+", choices=names, default=names)
    parser.add_argument("--op", nargs=argparse.REMAINDER, help="an op, and flags of `bench`")
    args = parser.parse_args(argv)

    out = args.results.resolve()
    runner = Runner(out)
    if "build" in args.stages and not runner.run(build_step()):
        return 1
    describe(runner)
    chosen = {name: steps for name, steps in stages(out).items() if name in args.stages}
    if args.op:
        chosen = one_op(args.op[0], args.op[1:])
    passed = [runner.run_stage(steps) for steps in chosen.values()]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
