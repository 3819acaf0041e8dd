import pytest
import torch

from tests.batches import REDUCTIONS
from tests.calls import arguments, every_loss, tensors

OPTIONS = {
    "masked_kl": [{}, {"estimator": "k2"}, {"estimator": "abs"}, {"estimator": "k1", "clamp": 0.3}],
    "masked_reduce": [{}],
    "ppo_loss": [{}, {"clip_high": 0.3, "dual_clip": 1.4}],
    "value_loss": [{}, {"clip": None}],
}

# Their formulas stop a gradient, so it is not the derivative of their value.
STOPPED = ["cispo_loss", "dppo_loss", "gspo_loss"]


@every_loss
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.mostly_slow
def test_first_and_second_derivatives(ops, name, reduction, packed):
    offsets = torch.tensor([0, 3, 3, 8]) if packed else None
    given = arguments(name, (8,) if packed else (2, 4), torch.float64, cu_seqlens=offsets)
    x = given.pop(next(iter(given))).requires_grad_()
    given["reduction"] = reduction
    if packed and reduction not in ("none", "sum"):
        given["normalizer"] = 5

    for options in OPTIONS.get(name, [{}]):

        def loss(x, options=options):
            return tensors(getattr(ops, name)(x, **given, **options))[0]

        if name not in STOPPED:
            assert torch.autograd.gradcheck(loss, x)
            assert torch.autograd.gradgradcheck(loss, x, fast_mode=True)
        # gradgradcheck trusts the gradient that create_graph gives, which takes another route.
        plain, graphed = (
            torch.autograd.grad(loss(x).sum(), x, create_graph=graph)[0] for graph in (False, True)
        )
        torch.testing.assert_close(graphed, plain, rtol=1e-12, atol=0)
