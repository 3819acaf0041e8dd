import pytest
import torch

from examples import cut_off
from examples.cut_off import LAST, LIMIT, TRUE_VALUES
from tests.batches import assert_within


@pytest.mark.slow
def test_bootstrapping_learns_the_true_values():
    assert_within(cut_off.learned_values("bootstrap"), TRUE_VALUES, 0.03)


@pytest.mark.slow
def test_ending_at_the_limit_learns_values_that_are_too_low():
    learned = cut_off.learned_values("score")
    assert (learned < TRUE_VALUES - 0.1).all()
    # No value can exceed the chance of reaching the right end within the limit.
    chance = torch.eye(LAST + 1)[LAST]
    for _ in range(LIMIT):
        chance[1:-1] = (chance[:-2] + chance[2:]) / 2
    assert (learned < chance[1:-1] + 0.02).all()


@pytest.mark.slow
def test_lambda_trades_bias_for_variance():
    bias, variance = cut_off.bias_and_variance(torch.zeros(LAST - 1))
    # At lambda 0 a critic of zeros sees only the moves that end the walk.
    missed = torch.tensor([0, 1, 2, 3, 4, 2, 3, 4, 5, 0]) / LAST
    assert_within(bias[0], missed.square().mean().sqrt(), 1e-5)
    assert bias[-1] < 0.03
    assert variance[0] < 1e-9
    assert (bias.diff() < 0).all()
    assert (variance.diff() > 0).all()
