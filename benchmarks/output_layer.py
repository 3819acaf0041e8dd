"""The output layer with backward, beside the unfused one and the fused layers of other packages."""

import argparse
import importlib.metadata
import importlib.util
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import rlhf_ext
from benchmarks.recording import DEVICE, MB, machine
from benchmarks.shares import now
from benchmarks.suite import GPT2, QWEN
from rlhf_ext._bench import results
from rlhf_ext._bench.contenders import EAGER, OURS
from rlhf_ext._bench.memory import peak_memory

FROZEN, TRAINED = "frozen weight", "trained weight"
HALF, SUPPORT = "trained, half the upstream gradients 0", "trained, a support of 8"
TRL, LIGER, TORCH = "TRL", "Liger", "linear_cross_entropy"
Layer = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def ours(hidden: Tensor, weight: Tensor, tokens: Tensor, support: Tensor | None) -> Tensor:
    return rlhf_ext.linear_logprobs(hidden, weight, tokens, support=support, allow_sync=True)


def unfused(hidden: Tensor, weight: Tensor, tokens: Tensor, support: Tensor | None) -> Tensor:
    logits = F.linear(hidden, weight)
    if support is not None:  # The token is the support's first id.
        return logits.gather(1, support).float().log_softmax(1)[:, 0]
    return -F.cross_entropy(logits.float(), tokens, reduction="none")


def trls(hidden: Tensor, weight: Tensor, tokens: Tensor, support: Tensor | None) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as chunk

    options = (1.0, chunk, None, 1.0, (), support)
    return ChunkedLogProbFunction.apply(hidden, weight, None, tokens, *options)[0]


def ligers(hidden: Tensor, weight: Tensor, tokens: Tensor, support: Tensor | None) -> Tensor:
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import (
        LigerFusedLinearScaledCrossEntropyFunction as Function,
    )

    return -Function.apply(hidden, weight, tokens)


def torchs(hidden: Tensor, weight: Tensor, tokens: Tensor, support: Tensor | None) -> Tensor:
    chunked = torch.nn.LinearCrossEntropyOptions()
    return -F.linear_cross_entropy(hidden, weight, tokens, reduction="none", options=chunked)


def contenders(case: str) -> dict[str, Layer]:
    found: dict[str, Layer] = {OURS: ours, EAGER: unfused}
    if importlib.util.find_spec("trl"):
        found[TRL] = trls
    if importlib.util.find_spec("liger_kernel") and DEVICE.type == "cuda" and case != SUPPORT:
        found[LIGER] = ligers
    if hasattr(F, "linear_cross_entropy") and case != SUPPORT:
        found[TORCH] = torchs
    return found


def measure(case: str, shape: list[int], dtype: torch.dtype, rounds: int) -> dict[str, Any]:
    """Checks each contender against the unfused layer, and then times them in turns."""
    count, width, size = shape
    torch.manual_seed(0)
    hidden = torch.randn(count, width, dtype=dtype, device=DEVICE, requires_grad=True)
    weight = torch.randn(size, width, dtype=dtype, device=DEVICE).mul_(3 / width**0.5)
    trained = [hidden] if case == FROZEN else [hidden, weight.requires_grad_()]
    tokens = torch.randint(size, (count,), device=DEVICE)
    support = (tokens[:, None] + size // 8 * torch.arange(8, device=DEVICE)) % size
    upstream = torch.randn(count, device=DEVICE)
    upstream[torch.randperm(count)[: count // 2 * (case == HALF)]] = 0

    def run(layer: Layer) -> list[Tensor]:
        logprobs = layer(hidden, weight, tokens, support if case == SUPPORT else None).float()
        return [logprobs.detach(), *torch.autograd.grad(logprobs, trained, upstream)]

    layers, expected = contenders(case), run(unfused)
    measured: dict[str, dict[str, Any]] = {}
    for name, layer in list(layers.items()):
        try:
            for x, y in zip(run(layer), expected, strict=True):
                error = float((x - y).norm() / y.norm())
                if not error < max(1e-4, 4 * torch.finfo(dtype).eps):
                    raise ValueError(f"it is off by {error:.1e}")
        except Exception as error:
            if name in (OURS, EAGER):
                raise
            # A peer may have no kernel for this card, or have changed its interface.
            print(f"{case:<42}{name:<22}left out: {error!r:.100}")
            del layers[name]
            continue
        with peak_memory(DEVICE) as peak:
            run(layer)
        extra = (peak.bytes or 0) - sum(x.nbytes for x in trained)
        measured[name] = {"peak_mb": round(max(extra, 0) / MB), "seconds": []}
    for _ in range(rounds):
        for name, layer in layers.items():
            began = now()
            run(layer)
            measured[name]["seconds"].append(round(now() - began, 5))
    return {"case": case, "shape": shape, "dtype": str(dtype)[6:], "contenders": measured}


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [8192, 4096, QWEN] if on_gpu else [2048, 768, GPT2]
    parser.add_argument("--shape", type=int, nargs=3, default=usual, metavar=("N", "H", "V"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()

    described, rows = machine(), []
    for name, package in {TRL: "trl", LIGER: "liger_kernel"}.items():
        if name in contenders(TRAINED):
            described["versions"][package] = importlib.metadata.version(package)
        else:
            print(f"{name} is not installed, or does not run on this device")
    for case in (FROZEN, TRAINED, HALF, SUPPORT):
        dtype = torch.bfloat16 if on_gpu else torch.float32
        rows.append(measure(case, args.shape, dtype, args.rounds))
        for name, own in rows[-1]["contenders"].items():
            seconds = statistics.median(own["seconds"])
            print(f"{case:<42}{name:<22}{seconds:9.4f} s{own['peak_mb']:8,} MB", flush=True)
        if args.results:
            results.write(args.results, described, rows)


if __name__ == "__main__":
    main()
