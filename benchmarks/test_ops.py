"""The per-token ops beside eager PyTorch: whole public calls, in float32 with a bool mask."""

import functools

import pytest
import torch

import rlhf_ext
from benchmarks import baselines
from benchmarks.measuring import DEVICES

LOSSES = ("masked_kl", "ppo_loss", "value_loss")  # Timed forward and backward.
WORKLOADS = [
    *(("gae", shape) for shape in [(512, 24), (64, 1024), (8, 32_768), (1024, 4096)]),
    *(("rollout_gae", shape) for shape in [(2048, 64), (24, 4096)]),
    *(
        (op, shape)
        for op in ("whiten", "kl_rewards", *LOSSES)
        for shape in [(64, 1024), (256, 4096)]
    ),
]


def workload_id(workload):
    op, (rows, length) = workload
    return f"{op}-{rows}x{length}" + ("-large" if rows * length > 200_000 else "")


def inputs(op, shape, device):
    torch.manual_seed(0)
    with torch.device(device):
        # On a grid, so that no token is within rounding of a clip's edge, where the gradient jumps.
        a, b, c = ((300 * torch.randn(shape)).round() / 1024 for _ in range(3))
        # Padded on the right, to between half and all of the row.
        mask = torch.arange(shape[1]) < torch.randint(shape[1] // 2, shape[1] + 1, (shape[0], 1))
        terminated, truncated = torch.rand(2, *shape) < 0.01
    a.requires_grad_(op in LOSSES)
    return {
        "gae": ((a, b, mask), {"gamma": 1.0, "lam": 0.95}),
        "rollout_gae": ((a, b, c, terminated, truncated), {"dim": 0, "gamma": 0.99, "lam": 0.95}),
        "whiten": ((a, mask), {}),
        "kl_rewards": ((c[:, 0].clone(), a, b, mask), {"beta": 0.1}),
        "masked_kl": ((a, b, mask), {}),
        "ppo_loss": ((a, b, c, mask), {}),
        "value_loss": ((a, b, c, mask), {}),
    }[op]


def run(function, args, options):
    result = function(*args, **options)
    if args[0].requires_grad:
        loss = result[0] if isinstance(result, tuple) else result
        result = loss, *torch.autograd.grad(loss, args[0])
    if args[0].is_cuda:
        torch.cuda.synchronize()
    return result


@pytest.mark.parametrize("module", [rlhf_ext, baselines], ids=["rlhf_ext", "eager"])
@pytest.mark.parametrize("workload", WORKLOADS, ids=workload_id)
@pytest.mark.parametrize("device", DEVICES)
def test_op(benchmark, device, workload, module):
    op, shape = workload
    args, options = inputs(op, shape, device)
    call = functools.partial(run, getattr(module, op), args, options)

    expected = run(getattr(rlhf_ext.reference, op), args, options)
    for found, wanted in zip(call(), expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())

    benchmark.group = f"{op} {shape[0]} x {shape[1]} on {device}"
    benchmark(call)
