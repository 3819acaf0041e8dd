import pytest
import torch
from torch import tensor

from tests import oracle
from tests.batches import CASES, NAN, Batch, assert_is, assert_within, case_id, tolerance


def test_the_score_goes_on_the_last_unmasked_token(ops):
    same = torch.full((4,), -1.0)
    rewards, kl = ops.kl_rewards(tensor(2.0), same, same, tensor([0, 1, 1, 0]), beta=0.1)
    assert_is(rewards, [0, 0, 2, 0])
    assert_is(kl, 0)


def test_a_truncated_or_empty_row_gets_no_score(ops):
    rewards, kl = ops.kl_rewards(
        tensor([2.0, NAN, NAN]),
        torch.full((3, 2), -1.0),
        torch.full((3, 2), -3.0),
        tensor([[1, 1], [1, 1], [0, 0]]),
        beta=0.25,
        truncated=tensor([False, True, False]),
    )
    assert_is(rewards, [[-0.5, 1.5], [-0.5, -0.5], [0, 0]])
    assert_is(kl, [4, 4, 0])


def test_a_nan_stays_in_its_packed_row(ops):
    rewards, kl = ops.kl_rewards(
        tensor([1.0, 1, NAN]),
        tensor([1.0, NAN, 1, 1, 1]),
        torch.zeros(5),
        beta=1,
        cu_seqlens=tensor([0, 1, 3, 5]),
    )
    assert_is(rewards, [0, NAN, 0, -1, NAN])
    assert_is(kl, [1, NAN, 2])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", [*CASES, (37,), (2, 3, 10)], ids=case_id)
def test_against_the_loop(ops, case, seed):
    batch = Batch(case, seed)
    logprobs, ref = batch.tokens(0.5, mean=-2), batch.tokens(0.5, mean=-2)
    truncated = torch.rand(batch.row_shape) < batch.choose(0.3, 0)
    scores = batch.real(torch.where(truncated, NAN, torch.randn(batch.row_shape)))
    estimator = batch.choose("k1", "k2", "k3", "abs")

    rewards, kl = ops.kl_rewards(
        scores,
        logprobs,
        ref,
        batch.mask,
        beta=batch.choose(0.25, tensor(0.25).double(), tensor(0.25).bfloat16()),
        estimator=estimator,
        truncated=batch.flags(truncated) if truncated.any() else None,
        cu_seqlens=batch.cu_seqlens,
    )

    differences = batch.split(logprobs.double() - ref.double())
    terms = [[oracle.kl(estimator, d)[0] for d in row] for row in differences]
    paid = zip(terms, scores.nan_to_num(0).flatten().tolist(), strict=True)
    bonus = batch.join([[0] * (len(row) - 1) + [score] if row else [] for row, score in paid])
    penalty = 0.25 * batch.join(terms)
    error = tolerance(batch.dtype)
    assert rewards.dtype == kl.dtype == batch.dtype
    assert kl.shape == batch.row_shape
    assert_within(rewards, bonus - penalty, error * (bonus.abs() + penalty.abs()))
    assert_within(
        kl.flatten(), [sum(row) for row in terms], [error * sum(map(abs, row)) for row in terms]
    )
