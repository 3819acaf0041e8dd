"""The results that every contender must give: those of `rlhf_ext.reference`."""

import copy

import torch

from rlhf_ext import reference
from rlhf_ext._bench.workloads import LINEAR, OVER_LOGITS, Inputs, Results

# The reference holds about ten float64 copies of the logits that it is given.
_LOGITS_AT_ONCE = 1 << 24


def expected_results(inputs: Inputs) -> Results:
    """The op's results and then any gradients, as `Inputs.run` orders them."""
    op = inputs.workload.op
    if op in (*OVER_LOGITS, *LINEAR):
        return _by_blocks(inputs)
    return tuple(x.detach() for x in inputs.run(getattr(reference, op)))


def _by_blocks(inputs: Inputs) -> Results:
    """Runs the reference on a few positions at a time, so that it fits beside large logits."""
    op, (positions, *_, vocabulary) = inputs.workload.op, inputs.workload.shape
    size = max(_LOGITS_AT_ONCE // vocabulary, 1)
    wholes: list[torch.Tensor] = []
    for start in range(0, positions, size):
        rows = slice(start, start + size)
        block = _block(inputs, rows)
        parts = [x.detach() for x in block.run(getattr(reference, op))]
        # The mean KL and the weight's gradient are sums over positions. The rest is by position.
        summed = [x.dim() == 0 for x in parts]
        summed[-1] |= op in LINEAR and inputs.workload.backward
        wholes = wholes or [
            torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
            if is_sum
            else x.new_empty(positions, *x.shape[1:])
            for x, is_sum in zip(parts, summed, strict=True)
        ]
        share = len(block.args[0]) / positions if op == "exact_kl" else 1
        for whole, part, is_sum in zip(wholes, parts, summed, strict=True):
            if is_sum:
                whole.add_(part, alpha=share)
            else:
                torch.mul(part, share, out=whole[rows])
    return tuple(whole.to(part.dtype) for whole, part in zip(wholes, parts, strict=True))


def _block(inputs: Inputs, rows: slice) -> Inputs:
    """The inputs of the same call, for only the positions in `rows`."""
    weights = (
        (1, 3)
        if inputs.workload.op == "linear_divergence"
        else (1,) * (inputs.workload.op in LINEAR)
    )
    block = copy.copy(inputs)
    block.args = tuple(x.detach()[... if i in weights else rows] for i, x in enumerate(inputs.args))
    block.trained = [x.requires_grad_() for x in block.args[: len(inputs.trained)]]
    block.upstream = [x[rows] for x in inputs.upstream]
    return block
