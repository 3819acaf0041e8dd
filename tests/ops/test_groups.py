import pytest
import torch
from torch import tensor

from tests import oracle
from tests.batches import NAN, Batch, assert_is, assert_within, tolerance


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"eps": 0}, [-1, 0.707107, 0, 0, -0.707107, 1, 0]),
        ({"scale": "none"}, [-1, 2, 0, 0, -2, 1, 0]),
        ({"scale": "none", "baseline": "leave_one_out"}, [-1.5, 4, 0, 0, -4, 1.5, 0]),
    ],
)
def test_uneven_groups_in_any_order(ops, options, expected):
    scores, ids = tensor([1, 4, 2, 9, 0, 3, NAN]), tensor([7, -2, 7, 2**62, -2, 7, 7])
    assert_is(ops.group_advantages(scores, ids, ~scores.isnan(), **options), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64])
def test_scores_that_are_not_floats(ops, dtype):
    found = ops.group_advantages(tensor([1, 0, 0, 0]).to(dtype), 2, scale="none")
    assert found.dtype == torch.float32
    assert_is(found, [0.5, -0.5, 0, 0])


@pytest.mark.parametrize("size", [1, 3, 7, 1000])
@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("scale", ["group", "batch"])
def test_equal_scores_give_exactly_zero(ops, size, by_id, scale):
    scores = tensor([0.1, 1e9 / 3, -1e-7], dtype=torch.float64).repeat_interleave(size)
    groups = torch.arange(3 * size) // size if by_id else size
    assert not ops.group_advantages(scores, groups, scale=scale, eps=0).any()


@pytest.mark.parametrize("groups", [2, tensor([5, 5, 1, 1, 9, 9])], ids=["size", "ids"])
def test_a_nan_stays_in_its_group(ops, groups):
    found = ops.group_advantages(tensor([1, 3, NAN, 0, 5, 5]), groups, scale="none")
    assert_is(found, [-1, 1, NAN, NAN, 0, 0])


@pytest.mark.parametrize("seed", range(24))
def test_against_the_loop(ops, seed):
    batch = Batch(([120, 12, 600][seed % 3],), seed)
    count, size = batch.shape[0], batch.choose(6, 1, 2, 12)
    scores = batch.tokens(mean=batch.choose(0, 100))
    groups, ids = size, torch.arange(count) // size
    if batch.choose(True, False):
        groups = ids = (torch.randint(count // size, (count,)) * 3 - 5).to(
            batch.choose(torch.int64, torch.int32, torch.uint8)
        )
    options = {"baseline": batch.choose("mean", "leave_one_out"), "eps": batch.choose(1e-6, 0.1)}
    options["scale"] = batch.choose("group", "batch", "none")
    found = ops.group_advantages(scores, groups, batch.mask, **options)
    expected = oracle.group_advantages(*batch.split(scores), *batch.split(ids), **options)
    assert found.dtype == batch.dtype
    assert_within(found, batch.join([expected]), tolerance(batch.dtype) * batch.keep)
