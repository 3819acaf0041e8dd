import math
import statistics

import pytest
import torch
from torch import tensor

from tests import oracle
from tests.batches import CASES, NAN, Batch, assert_is, assert_within, case_id, tolerance


@pytest.mark.parametrize(
    ("options", "expected", "outside"),
    [
        ({}, [1, 4], 0),
        ({"max_ratio": 3}, [1, 3], 0.5),
        ({"max_ratio": 3, "outside": "drop"}, [1, 0], 0.5),
        ({"level": "sequence"}, [4, 4], 0),
        ({"level": "geometric"}, [2, 2], 0),
        ({"level": "geometric", "min_ratio": 3}, [3, 3], 1),
        ({"level": "geometric", "min_ratio": 3, "outside": "drop"}, [0, 0], 1),
    ],
)
def test_worked_examples(ops, options, expected, outside):
    logprobs = tensor([0, NAN, math.log(4)])
    weights, stats = ops.importance_weights(logprobs, torch.zeros(3), ~logprobs.isnan(), **options)
    assert_is(weights, [expected[0], 0, expected[1]])
    effective = sum(expected) ** 2 / (2 * sum(w * w for w in expected) or 1)
    assert list(stats) == ["tokens", "outside_fraction", "kl", "effective_sample_size"]
    assert_is(torch.stack([*stats.values()]), [2, outside, (3 - math.log(4)) / 2, effective])


def test_a_long_rows_product_is_limited(ops):
    logprobs = tensor([[1.0], [-1.0]]).expand(2, 1000)
    weights, stats = ops.importance_weights(logprobs, torch.zeros(2, 1000), level="sequence")
    assert_is(weights[:, 0] / tensor([20.0, -20]).exp(), [1, 1])
    assert_within(stats["effective_sample_size"], 0.5, 0.5 * tolerance(torch.float32))


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_a_nan_is_not_dropped(ops, level):
    logprobs = tensor([[0, NAN], [0, 0]])
    options = {"level": level, "max_ratio": 2, "outside": "drop"}
    weights, stats = ops.importance_weights(logprobs, torch.zeros(2, 2), **options)
    assert weights.isnan().tolist() == [[level != "token", True], [False, False]]
    assert stats["effective_sample_size"].isnan()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_against_the_loop(ops, case, seed):
    batch, level = Batch(case, seed), ["geometric", "sequence", "token"][seed]
    pair = [batch.tokens(0.4 if level == "token" else 0.01) for _ in range(2)]
    (low, high), outside = batch.choose((0.9, 1.001), (0.997, 3)), batch.choose("clamp", "drop")
    options = {"level": level, "min_ratio": low, "max_ratio": high, "outside": outside}
    weights, stats = ops.importance_weights(
        *pair, batch.mask, **options, cu_seqlens=batch.cu_seqlens
    )

    rows = batch.split(pair[0].double() - pair[1].double())
    combine = math.fsum if level == "sequence" else statistics.fmean
    logs = [row if level == "token" or not row else [combine(row)] * len(row) for row in rows]
    ratios = batch.join(logs).exp()
    beyond = ((ratios < low) | (ratios > high)) & batch.keep
    expected = ratios.clamp(low, high) * (batch.keep & ~(beyond & (outside == "drop")))
    error, count = tolerance(batch.dtype), max(int(batch.keep.sum()), 1)
    assert_within(weights, expected, error * expected)
    kl = math.fsum(oracle.exp_excess(y) for row in rows for y in row) / count
    effective = expected.sum() ** 2 / (count * expected.square().sum() or 1)
    wanted = [batch.keep.sum(), beyond.sum().double() / count, kl, effective]
    for found, x in zip(stats.values(), wanted, strict=True):
        assert_within(found, x, error * x)
