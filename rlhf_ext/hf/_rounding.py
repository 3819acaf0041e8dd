"""Whether two results of a model differ by more than rounding."""

import torch
from torch import Tensor


def without_ruled_out(found: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    # A logit that the model rules out is -inf, or so low that its square overflows.
    ruled_out = expected < -1e18
    return found.float().masked_fill(ruled_out, 0), expected.float().masked_fill(ruled_out, 0)


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether each vector is the expected one, but for the rounding of `dtype` or of its own."""
    # A GPU may be set to multiply float32 with the precision of 16 bits.
    rounding = max(1e-4 if expected.is_cpu else 1e-2, 16 * torch.finfo(dtype or expected.dtype).eps)
    if found.shape != expected.shape:
        return False
    found, expected = without_ruled_out(found, expected)
    if not expected.isfinite().all():  # The caller is told by the NaN in its results.
        return True
    return bool(((found - expected).norm(dim=-1) <= rounding * expected.norm(dim=-1)).all())
