"""Calls that reach every way of dividing work in csrc/cuda/plan.h, wherever its thresholds lie."""

import torch

from rlhf_ext import reference
from tests.calls import LINEAR, PACKABLE, PER_TOKEN, POLICY_LOSSES, VOCABULARY, arguments, results

OPS = [*PER_TOKEN, "token_logprobs_and_entropy", "exact_kl", "token_divergence"]
# Thresholds are powers of two, so these lie on both sides of each that is below the last.
LENGTHS = [2**power + extra for power in range(2, 14) for extra in (0, 1)]


def calls(name, multiprocessors, device="cpu"):
    """Arguments for a few rows of every length, and for rows enough to fill the card."""
    many = [(8 * multiprocessors, 4099), (130 * multiprocessors, 260), (1100 * multiprocessors, 3)]
    for i, (rows, length) in enumerate([*((3, length) for length in LENGTHS), *many]):
        dtype = (torch.float32, torch.bfloat16, torch.float64)[i % 3]
        if name in VOCABULARY:
            yield arguments(name, (1, rows), dtype, device, vocabulary=length)
        elif name in PACKABLE:
            yield _off_the_edges(name, arguments(name, (rows, length), dtype, device))
        else:
            yield arguments(name, (rows, length), dtype, device) | {"dim": 1}
            yield arguments(name, (length, rows), dtype, device) | {"dim": 0}
    if name in PACKABLE:
        for lengths in ([1, 700, 2, 3, 64, 0, 9], [3, 33_000, 0], [2, 1] * 600):
            offsets = torch.tensor([0, *lengths]).cumsum(0)
            yield arguments(name, (sum(lengths),), device=device, cu_seqlens=offsets)


def _off_the_edges(name, given):
    """Among millions of ratios one would be within rounding of a clip, where the gradient jumps."""
    keys = ("logprobs", "old_logprobs") if name in POLICY_LOSSES else ()
    return given | {key: (given[key] * 1024).round() / 1024 for key in keys}


def check(ops, name, given):
    """Results and gradients equal the reference's, relative to the largest of each."""
    found = results(getattr(ops, name), name, given)
    expected = results(getattr(reference, name), name, given)
    for x, y in zip(found, expected, strict=True):
        error = 1e-10 if x.dtype == torch.float64 else max(1e-5, torch.finfo(x.dtype).eps)
        if name in LINEAR:  # Its products round, each in its own order.
            error = max(1e-4, 4 * torch.finfo(given["hidden"].dtype).eps)
        # A mean of terms of both signs may be far smaller than they are, at about 0.3.
        scale = 0.3 if y.dim() == 0 else y.abs().max().item()
        torch.testing.assert_close(x, y, rtol=error, atol=error * scale)
