"""torch.ops skips the Python checks, and must still stay in bounds. Runs under ASan as well."""

import pytest
import torch

from rlhf_ext import _backend
from tests.calls import FROM_HIDDEN, LINEAR, OPS, arguments, results
from tests.recording import recorded_calls

# Ids take the place of the groups' size.
UNREAD = [(f"rlhf_ext{kind}::group_advantages", 2) for kind in ("", "_emulated")]


def spoiled(value):
    if isinstance(value, torch.Tensor):
        flat = value.flatten()
        return [
            flat[:-1].clone(),
            flat[:0].clone(),
            torch.cat([flat, flat]),
            value.to(torch.complex64),
            value.to(torch.float8_e5m2),
        ]
    return [-100, 100] if type(value) is int else []


@pytest.mark.parametrize("name", [name for name in OPS if name not in LINEAR[1:]])
def test_a_spoiled_argument_is_refused(kernels, name):
    given = arguments(name)
    if name in FROM_HIDDEN:
        given["support"] = torch.randint(5, (3, 9, 2))
    calls = recorded_calls(lambda: results(getattr(kernels, name), name, given))
    # Any start of a slice is valid, so the ops that the layer shares are left to their own turn.
    calls = [call for call in calls if name not in FROM_HIDDEN or "row_" in call[0].name()]
    assert calls
    for op, good in calls:
        for i, value in enumerate(good):
            for bad in spoiled(value):
                if (op.name(), i) in UNREAD:
                    continue
                with pytest.raises(ValueError, match=r"must|unsupported|unknown|out of range"):
                    op(*good[:i], bad, *good[i + 1 :])


def test_narrower_scales_are_refused(kernels):
    x = torch.ones(2, 3, device=kernels.device)
    with pytest.raises(ValueError, match="scales must be float64"):
        _backend.ops.loss_backward(x, None, None, 3, x[0, 0], x[0])
    with pytest.raises(ValueError, match="moments must be float64"):
        _backend.ops.whiten(x, None, x, None, False, 1, 0)


def test_a_tensor_whose_storage_was_freed_is_refused(kernels):
    x = torch.ones(2, 3, device=kernels.device)
    x.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"storage|not allocated"):
        _backend.ops.discounted_returns(x, None, None, 1.0)
