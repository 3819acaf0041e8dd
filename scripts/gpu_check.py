"""`make gpu-check`: builds for the GPU at hand, then tests and times the kernels and the trainer.

It uses the installed torch and needs no network. The most valuable stages come first, and all
output is written as it arrives, so a run that is cut short keeps what it has found. It ends by
printing summary.txt, the page to paste into a report.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = sys.executable
PYTEST = (PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short")
ON_GPU = (*PYTEST, "-m", "gpu and not download")
TAIL_LINES = 30
GRACE_SECONDS = 8
PAGE, PAGE_LINES = "summary.txt", 24
# The lines of pytest's output that say what failed, and how many passed.
PYTEST_RESULTS = re.compile(r"(FAILED|ERROR) |\d+ (passed|failed|skipped|error)")


@dataclass(frozen=True)
class Step:
    """One command. The steps of a stage run side by side."""

    name: str
    seconds: int
    command: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)
    tabulates: bool = False  # Whether what it prints is a result, which goes on the page.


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

    def table(name: str, seconds: int, program: str, *flags: str) -> list[Step]:
        return [Step(name, seconds, (PYTHON, "-m", program, *flags), tabulates=True)]

    def gpu_tests(name: str, seconds: int, selection: str) -> list[Step]:
        return [Step(name, seconds, (*ON_GPU, "tests/test_gpu.py", "-k", selection))]

    def sanitizer(tool: str) -> Step:
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9"]
        command += ["--kernel-name", "kns=rlhf", *ON_GPU, "tests/test_gpu.py", "tests/ops"]
        command += ["-k", "every_path or every_skew or bad_offsets"]
        # Without torch's cache each tensor is its own allocation, so an overrun is out of bounds.
        return Step(tool, 120, command, one_thread | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    def prefixes(attention: str) -> list[Step]:
        flags = f"--attention={attention}", f"--results={out}/prefixes-{attention}-cuda.json"
        return table(f"prefixes, {attention}", 60, "benchmarks.prefixes", *flags)

    attentions = ["sdpa"] + ["flash_attention_2"] * bool(importlib.util.find_spec("flash_attn"))
    # The ignored tests use no GPU, and import packages that may be missing.
    tests = [*ON_GPU, "-n", str(workers), "-k", "not alone_on_the_card and not captured_graph"]
    tests += [f"--ignore=tests/{folder}" for folder in ("feedback", "cli", "report", "data")]
    return {
        "smoke": gpu_tests("smoke", 60, "is_right"),
        "bfloat16": table("bfloat16", 90, "benchmarks.bfloat16", "--offline"),
        "headline": timing("headline", 120, "headline", "headline"),
        "tests": [Step("tests", 240, tests, one_thread)],
        "graphs": gpu_tests("graphs", 60, "captured_graph"),
        "streams": gpu_tests("streams", 60, "side_stream"),
        "waits": table("waits", 40, "benchmarks.waits"),
        "serial": gpu_tests("serial", 90, "alone_on_the_card and not side_stream"),
        "layer": table("layer", 240, "benchmarks.output_layer", f"--results={out}/layer-cuda.json"),
        "prefixes": [step for kind in attentions for step in prefixes(kind)],
        "sampling": [Step("sampling, checked", 90, (*ON_GPU, "tests/hf/test_sample.py"))],
        "sampling-speed": table(
            "sampling", 240, "benchmarks.sampling", f"--results={out}/sampling-cuda.json"
        ),
        "step": table("step", 90, "benchmarks.grpo_step"),
        "sanitizers": [sanitizer(tool) for tool in ("memcheck", "racecheck", "synccheck")],
        "benchmarks": timing("benchmarks", 150, "not headline", "speed"),
        "memory": module("memory", 40, "benchmarks.memory", "memory"),
        "train": module("train", 150, "benchmarks.offline", "step"),
    }


def one_op(op: str, flags: Sequence[str]) -> dict[str, list[Step]]:
    """The quick loop for tuning: checks one op on every path, and times it."""
    check = (*ON_GPU, "tests/test_gpu.py", "-k", f"{op} and (is_right or every_path)")
    bench = (PYTHON, "-m", "rlhf_ext", "bench", "--ops", op, *flags)
    return {"check": [Step("check", 60, check)], "time": [Step("time", 120, bench, tabulates=True)]}


class Runner:
    """Runs steps, adding their output to log.txt and their outcome to the page."""

    def __init__(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self._out, self._lock = out, threading.Lock()

    def write(self, file: str, line: str) -> None:
        with self._lock, (self._out / file).open("a", encoding="utf-8") as stream:
            print(line, file=stream)

    def run(self, step: Step) -> bool:
        """Whether it passed. If not, the end of its output is printed."""
        began = time.monotonic()
        self.write("log.txt", f"{step.name}| $ {' '.join(step.command)}")
        # SIGINT first, so that pytest still prints the failures it has seen.
        limit = ("timeout", "--signal=INT", f"--kill-after={GRACE_SECONDS}")
        with subprocess.Popen(
            [*limit, str(step.seconds), *step.command],
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | step.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process:

            def logged(stream: Iterable[str] | None) -> list[str]:
                lines = []
                for line in stream or ():
                    lines.append(line.rstrip())
                    self.write("log.txt", f"{step.name}| {lines[-1]}")
                return lines

            with ThreadPoolExecutor(2) as pool:
                output, errors = pool.map(logged, (process.stdout, process.stderr))
        status, seconds = process.returncode, time.monotonic() - began
        outcome = "passed" if status == 0 else f"FAILED with status {status}"
        if status != 0 and seconds >= step.seconds:
            outcome = "FAILED at its time limit"
        heading = f"{step.name}: {outcome} in {seconds:.0f} s"
        print(*(output + errors)[-TAIL_LINES:] if status else (), heading, sep="\n", flush=True)

        shown = [line for line in output if step.tabulates or PYTEST_RESULTS.match(line)]
        shown += errors[-1:] if status else []
        self.write(PAGE, "\n    ".join([heading, *(line[:160] for line in shown[-PAGE_LINES:])]))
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


def machine_step() -> Step:
    """Names the code, the card and the build."""
    return Step("machine", 60, (PYTHON, "-m", "benchmarks.recording"), tabulates=True)


def main(argv: Sequence[str] | None = None) -> int:
    names = ["build", *stages(ROOT)]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("results", type=Path, help="the folder to write to")
    parser.add_argument("--stages", nargs="+", choices=names, default=names)
    parser.add_argument("--op", nargs=argparse.REMAINDER, help="an op, and flags of `bench`")
    args = parser.parse_args(argv)

    out = args.results.resolve()
    runner = Runner(out)
    passed = [runner.run(build_step())] if "build" in args.stages else []
    passed += [runner.run(machine_step())]
    chosen = {name: steps for name, steps in stages(out).items() if name in args.stages}
    if args.op:
        chosen = one_op(args.op[0], args.op[1:])
    try:
        passed += [runner.run_stage(steps) for steps in chosen.values()]
    finally:
        print(f"\n----- {out / PAGE} -----\n{(out / PAGE).read_text('utf-8')}", end="")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
