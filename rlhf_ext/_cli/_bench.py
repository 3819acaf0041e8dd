"""`rlhf-ext bench`: chooses the workloads, times them, and prints each as it ends."""

import argparse
import itertools
import os
import re
import sys
from pathlib import Path

import torch

from rlhf_ext import _backend, _bench
from rlhf_ext._bench import (
    DIFFERENTIABLE,
    DTYPES,
    LINEAR,
    MASK_DTYPES,
    OPS,
    OVER_BUFFERS,
    OVER_LOGITS,
    Inputs,
    Timing,
    Workload,
    WrongResultError,
    built_in,
)
from rlhf_ext._errors import UserValueError

_SECONDS, _ROUNDS = 0.3, 30
_LEGEND = """
speed-up  how many times as fast rlhf_ext is as that row; spread: between the quartiles
GB/s      the bytes of the op's inputs and results over the time, the device's on a GPU. They
          include the padding, a quarter of each row on average, whose inputs the CPU kernels skip
chunked   the fastest plain PyTorch we can write; it takes padding, but no holes in the mask
floor     torch copying and summing as many numbers as the op must write and read"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="where to run: cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add(
        "--ops",
        nargs="+",
        choices=OPS,
        metavar="OP",
        help=f"the ops to time (default: all of {', '.join(OPS)})",
    )
    add(
        "--shapes",
        nargs="+",
        type=_shape,
        metavar="AxB",
        help="the sizes to time: rows x tokens; steps x environments for rollout_gae, vtrace and "
        "reverse_scan; groups x size for group_advantages; positions x vocabulary for logits; "
        "positions x width x vocabulary for the linear ops",
    )
    add(
        "--dtypes",
        nargs="+",
        choices=DTYPES,
        default=DTYPES[:1],
        help="the inputs' dtypes (default: float32)",
    )
    add(
        "--mask-dtype", choices=MASK_DTYPES, default="bool", help="the mask's dtype (default: bool)"
    )
    add("--forward-only", action="store_true", help="do not time backward")
    add("--compile", action="store_true", help="add torch.compile, which takes minutes")
    add("--json", type=_writable, metavar="FILE", help="also write the results to this file")


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", text.lower().replace(",", "")):
        raise argparse.ArgumentTypeError(
            f"expected two or three positive sizes such as 64x1024, got {text!r}"
        )
    return tuple(map(int, text.lower().replace(",", "").split("x")))


def _writable(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", name):
        raise UserValueError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    if name == "cpu":
        return torch.device(name)
    device = torch.device("cuda", int(name[5:] or 0))
    if device.index >= torch.cuda.device_count():
        raise UserValueError(f"--device is {name}, but torch sees {torch.cuda.device_count()} GPUs")
    if cause := _backend.obstacle(device):
        raise UserValueError(f"there are no kernels to time on {device}: {cause}")
    return device


def _default_shapes(op: str, on_gpu: bool) -> list[tuple[int, ...]]:
    positions = 2048 if on_gpu else 128
    if op in LINEAR:
        return [(positions, 768, 50_257)]
    if op in OVER_LOGITS:
        return [(positions, 50_257)]
    if op in OVER_BUFFERS:
        return [(2048, 64), (24, 4096)]
    if op == "group_advantages":
        return [(512, 8)]
    return [(64, 1024), (8192, 1024) if on_gpu else (256, 4096)]


def workloads(args: argparse.Namespace, on_gpu: bool) -> list[Workload]:
    """The workloads that the command's flags select."""
    chosen = []
    for op in dict.fromkeys(args.ops or OPS):
        rank = 3 if op in LINEAR else 2
        shapes = [s for s in args.shapes or _default_shapes(op, on_gpu) if len(s) == rank]
        if args.ops and not shapes:
            raise UserValueError(f"{op} needs a shape of {rank} sizes, and --shapes has none")
        backward = op in DIFFERENTIABLE and not args.forward_only
        # Logits are as often read without a gradient: for the old policy and the reference.
        passes = [False, True] if backward and op in OVER_LOGITS else [backward]
        for shape, dtype, back in itertools.product(shapes, args.dtypes, passes):
            chosen.append(Workload(op, shape, back, dtype, args.mask_dtype))
    for shape in args.shapes or []:
        if all(workload.shape != shape for workload in chosen):
            raise UserValueError(f"none of --ops takes a shape of {len(shape)} sizes")
    return chosen


def run(args: argparse.Namespace) -> int:
    device = _device(args.device)
    on_gpu = device.type == "cuda"
    chosen = workloads(args, on_gpu)
    machine = _bench.machine(device)
    hardware = machine["gpu"] or "{cpu}, {instruction_set}, {threads} threads".format(**machine)
    print(f"{hardware}; torch {torch.__version__}\n\n{_bench.heading(on_gpu)}")
    measured = []
    for workload in chosen:
        try:
            measured.append(_measure(workload, device, args.compile))
        except WrongResultError as error:
            print(f"rlhf-ext: error: {error}", file=sys.stderr)
            return 1
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
                raise
            raise UserValueError(
                f"{workload} does not fit in memory; give smaller --shapes"
            ) from None
        print(*_bench.table(measured[-1], on_gpu), sep="\n", flush=True)
        if args.json:  # Each time, so that an interrupted run keeps what it has measured.
            _bench.write(args.json, machine, measured)
    print(_LEGEND)
    return 0


def _measure(workload: Workload, device: torch.device, compiled: bool) -> _bench.Result:
    inputs = Inputs(workload, device)
    timing = Timing(inputs, built_in(inputs, compiled), _SECONDS, _ROUNDS)
    timing.run()
    return timing.result()
