import pytest
import torch
from torch import tensor

from tests import oracle
from tests.batches import NAN, Batch, assert_is, assert_within, tolerance
from tests.ops.test_rollout_gae import BUFFERS, buffer_id


def test_one_token(ops):
    assert_is(ops.whiten(tensor([3.0, 9]), tensor([1, 0])), [0, 0])


def test_nothing_unmasked(ops):
    assert_is(ops.whiten(tensor([NAN, 9]), tensor([0, 0]), keep_mean=True), [0, 0])


def test_the_papers_reward_whitening(ops):
    whitened = ops.whiten(torch.linspace(1.2, 2.0, 9), keep_mean=True, correction=0)
    assert_within(whitened[[0, 1, -1]], [0.0508, 0.4381, 3.1492], 5e-5)


def test_groups_of_responses(ops):
    scores = tensor([[1.0, 3], [5, 5], [NAN, 0]])
    expected = [[-0.707107, 0.707107], [0, 0], [NAN, NAN]]
    assert_is(ops.whiten(scores, dim=1), expected)
    assert_is(ops.whiten(scores.T, dim=0).T, expected)


def test_a_divisor_that_is_not_positive_means_no_variance(ops):
    assert_is(ops.whiten(tensor([1.0, 3]), correction=2, eps=0.25), [-2, 2])


def check_against_loop(ops, batch, x, dim, **options):
    whitened = ops.whiten(x, batch.mask, dim=dim, **options)
    assert whitened.shape == x.shape
    assert whitened.dtype == batch.dtype

    def groups(t):
        return t.reshape(1, -1) if dim is None else t.movedim(dim, -1).reshape(-1, x.shape[dim])

    keep = groups(batch.keep)
    expected = torch.zeros(keep.shape, dtype=torch.float64)
    rows = zip(groups(x).tolist(), keep.tolist(), strict=True)
    kept = [[value for value, flag in zip(*row, strict=True) if flag] for row in rows]
    expected[keep] = tensor(
        [y for row in kept for y in oracle.whiten(row, **options)], dtype=torch.float64
    )
    bound = tolerance(batch.dtype) * expected.abs().amax(-1, keepdim=True) * keep
    assert_within(groups(whitened), expected, bound)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("shape", "dim"), BUFFERS, ids=buffer_id)
def test_against_the_loop(ops, shape, dim, seed):
    batch = Batch(shape, seed)
    x = batch.tokens(2.0, mean=1)
    options = {
        "keep_mean": batch.choose(False, True),
        "correction": batch.choose(1, 0),
        "eps": batch.choose(1e-8, 0.1),
    }
    check_against_loop(ops, batch, x, dim, **options)
    if seed == 0:
        check_against_loop(ops, batch, x, None, **options)


@pytest.mark.parametrize("dim", [None, 0, 1])
def test_a_mean_that_dwarfs_the_spread(ops, dim):
    batch = Batch((70, 300), 0)
    check_against_loop(ops, batch, batch.tokens(0.1, mean=1e6), dim)


def test_an_outlier_in_first_place(ops):
    batch = Batch((1, 9000), 0)
    x = batch.tokens()
    x[0, batch.rows[0][0]] = 1e7
    check_against_loop(ops, batch, x, None)
