"""When scores count as equal."""

import torch

# Scores are kept in float32, and a reward may have computed them in it.
_RELATIVE = 4 * torch.finfo(torch.float32).eps
_ABSOLUTE = 1e-12  # What float64 leaves of a sum that should be 0, such as 0.1 + 0.2 - 0.3.


def is_rounding(difference: float, size: float) -> bool:
    """Whether rounding alone can explain that difference between numbers of that size."""
    return abs(difference) <= _RELATIVE * abs(size) + _ABSOLUTE
