"""What the benchmarks share: inputs, peak memory and a description of the machine."""

import ctypes
import json
import re
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch

from rlhf_ext import _backend

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
VOCABULARY, WIDTH = 50_257, 768
MB = 1e6


def vocabulary_inputs(op, tokens, device):
    torch.manual_seed(0)
    with torch.device(device):
        ids = torch.randint(VOCABULARY, (tokens,))
        if op.startswith("linear"):
            hidden, weight = torch.randn(tokens, WIDTH), torch.randn(VOCABULARY, WIDTH).mul_(0.1)
            return hidden.requires_grad_(), weight.requires_grad_(), ids
        logits = torch.randn(tokens, VOCABULARY).mul_(3)
        other = logits + torch.randn_like(logits) if op == "exact_kl" else ids
        return logits.requires_grad_(), other


def differentiate(results, inputs):
    return torch.autograd.grad(sum(map(torch.sum, results)), [x for x in inputs if x.requires_grad])


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def peak_memory(device):
    """Sets `.bytes` to how far memory rose above where it stood.

    On CPU that is the process's resident set as Linux counts it, so nothing can hide from it.
    """
    peak = SimpleNamespace()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated() - start
    else:
        ctypes.CDLL(None).malloc_trim(0)  # Or freed memory would be reused unseen.
        Path("/proc/self/clear_refs").write_text("5")
        start = _resident("VmRSS")
        yield peak
        peak.bytes = _resident("VmHWM") - start


def machine():
    return {
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "instruction_set": _backend.cpu.instruction_set(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }


def write_json(path, rows):
    if path:
        Path(path).write_text(json.dumps({"machine": machine(), "results": rows}, indent=1) + "\n")
