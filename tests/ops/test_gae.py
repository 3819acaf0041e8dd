import itertools
import math

import pytest
import torch
from torch import tensor

from rlhf_ext import reference
from tests import oracle
from tests.batches import CASES, NAN, Batch, assert_is, assert_within, case_id, tolerance

HALF = {"gamma": 0.5, "lam": 0.5}
ONE = {"gamma": 1.0, "lam": 1.0}
CRITIC = tensor([0.45, 0.70, 0.80, 0.95])


def test_the_sum_telescopes(ops):
    rewards = tensor([0.0, 0, 0, 1])
    advantages, returns = ops.gae(rewards, CRITIC, **ONE)
    assert_is(advantages, [0.55, 0.30, 0.20, 0.05])
    assert_is(returns, [1, 1, 1, 1])
    assert_is(ops.gae(rewards, CRITIC, gamma=1.0, lam=0.0)[0], [0.25, 0.10, 0.15, 0.05])


def test_cut_off_is_not_ended(ops):
    advantages, _ = ops.gae(
        torch.zeros(2, 4),
        CRITIC.expand(2, 4),
        truncated=tensor([True, False]),
        bootstrap_values=tensor([0.9, NAN]),
        **ONE,
    )
    assert_is(advantages, [[0.45, 0.20, 0.10, -0.05], [-0.45, -0.70, -0.80, -0.95]])


def test_padding_does_not_leak(ops):
    advantages, returns = ops.gae(
        tensor([0.0, 1, 0]), tensor([0.5, 0.25, NAN]), tensor([1, 1, 0]), **HALF
    )
    assert_is(advantages, [-0.1875, 0.75, 0])
    assert_is(returns, [0.3125, 1, 0])


def test_tool_output_is_skipped(ops):
    advantages, _ = ops.gae(tensor([0.0, 9, 1]), tensor([0.5, 7, 0.25]), tensor([1, 0, 1]), **HALF)
    assert_is(advantages, [-0.1875, 0, 0.75])


def test_sums_are_not_in_bfloat16(ops):
    ones = torch.ones(512, dtype=torch.bfloat16)
    advantages, _ = ops.gae(ones, torch.zeros_like(ones), **ONE)
    assert advantages.dtype == torch.float32
    assert advantages.tolist() == list(range(512, 0, -1))


def test_a_long_response(ops):
    advantages, _ = ops.gae(torch.ones(131_072), torch.zeros(131_072), gamma=1.0, lam=0.95)
    assert_is(advantages[0], 20)


def test_discounted_returns(ops):
    returns = ops.discounted_returns(tensor([1.0, NAN, 2, 4]), tensor([1, 0, 1, 1]), gamma=0.5)
    assert_is(returns, [3, 0, 4, 4])


def test_defaults(ops):
    rewards, values = tensor([0.0, 1]), tensor([0.0, 0])
    assert_is(ops.gae(rewards, values)[0], [0.95, 1])
    assert_is(ops.lambda_returns(rewards, values), [0.95, 1])
    assert_is(ops.discounted_returns(rewards), [1, 1])


def check_against_loop(batch, results, rewards, values, gamma, lams, after):
    advantages, returns, scales = [], [], []
    for r, v, lam, last in zip(batch.split(rewards), batch.split(values), lams, after, strict=True):
        a = oracle.gae(r, v, gamma, lam, last)
        advantages.append(a)
        returns.append([x + y for x, y in zip(a, v, strict=True)])
        changes = [y - x for x, y in itertools.pairwise([*v, last])]
        # Without the returns, which would excuse a large critic's errors.
        scales.append(max(map(abs, [*a, *r, *changes]), default=0))
    assert results[0].dtype == results[1].dtype == batch.dtype
    bound = tolerance(batch.dtype) * batch.per_row(scales)
    returns = batch.join(returns)
    assert_within(results[0], batch.join(advantages), bound)
    assert_within(results[1], returns, bound + torch.finfo(batch.dtype).eps * returns.abs())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", [*CASES, (37,), (2, 3, 10)], ids=case_id)
def test_against_the_loop(ops, case, seed):
    batch = Batch(case, seed)
    rewards, values = batch.tokens(), batch.tokens()
    gamma, lam = batch.choose(0.99, 1.0, 0.5, 0.0), batch.choose(0.95, 1.0, 0.0, None)
    options = {"gamma": gamma, "lam": lam, "cu_seqlens": batch.cu_seqlens}
    lams, after = [lam] * len(batch.rows), [0.0] * len(batch.rows)
    if lam is None:
        options["lam"] = batch.real(torch.rand(batch.row_shape))
        lams = options["lam"].flatten().tolist()
    if batch.choose(True, False):
        truncated = torch.rand(batch.row_shape) < 0.5
        bootstrap = batch.real(torch.where(truncated, torch.randn(batch.row_shape), NAN))
        options |= {"truncated": batch.flags(truncated), "bootstrap_values": bootstrap}
        after = bootstrap.nan_to_num(0).flatten().tolist()

    results = ops.gae(rewards, values, batch.mask, **options)
    check_against_loop(batch, results, rewards, values, gamma, lams, after)
    if seed == 0:
        assert torch.equal(ops.lambda_returns(rewards, values, batch.mask, **options), results[1])


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_no_carry_is_lost(ops, case):
    """Undiscounted sums of small integers are exact, so decay cannot hide a fault."""
    batch = Batch(case, 1)
    rewards = torch.randint(-4, 5, batch.shape).float()
    expected = [list(itertools.accumulate(row[::-1]))[::-1] for row in batch.split(rewards)]
    returns = ops.discounted_returns(rewards, batch.mask, cu_seqlens=batch.cu_seqlens)
    assert_within(returns, batch.join(expected), 0)


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 0.95), (1.0, 1.0), (0.9999, 0.999)])
def test_a_critic_at_100_keeps_its_advantages_accurate(ops, gamma, lam):
    batch = Batch((2, 5000), 0)
    rewards, values = batch.tokens(0.01), batch.tokens(0.01, mean=100)
    options = {"truncated": torch.ones(2), "bootstrap_values": torch.full((2,), 100.0)}
    results = ops.gae(rewards, values, batch.mask, gamma=gamma, lam=lam, **options)
    check_against_loop(batch, results, rewards, values, gamma, [lam] * 2, [100.0] * 2)


def test_rounding_does_not_add_up_along_a_row(ops):
    """A periodic critic repeats its rounding errors, while the true advantages stay small."""
    values = tensor([0.1, 1e-4, 0.7]).repeat(30_000)
    advantages, _ = ops.gae(torch.zeros_like(values), values, **ONE)
    assert_within(advantages, -values, 1e-6)


@pytest.mark.parametrize("gamma", [1.0, 0.9999, 0.976])
@pytest.mark.parametrize("mean", [0, 100])
def test_the_longest_memory_that_a_cpu_scans_in_float32_is_accurate(kernels, gamma, mean):
    """Periodic rows, whose rounding errors repeat, and are as large as they get beside the sums."""
    batch, lam = Batch((16, 1200), 0), 0.951 / gamma
    batch.keep.fill_(True)
    batch.rows = torch.arange(16 * 1200).view(16, -1).tolist()
    rewards, values = torch.randn(2, 16, 3, dtype=torch.float64)
    rewards = (rewards - rewards.mean(1, keepdim=True) + (1 - gamma) * mean).float().repeat(1, 400)
    values = (values / (1 + mean) + mean).float().repeat(1, 400)
    last = values[:, 0]
    options = {"gamma": gamma, "lam": lam - 1e-9}
    along = kernels.gae(rewards, values, truncated=torch.ones(16), bootstrap_values=last, **options)
    across = kernels.rollout_gae(rewards.T, values.T, last, torch.zeros(1200, 16), dim=0, **options)
    for results in (along, [x.T for x in across]):
        check_against_loop(batch, results, rewards, values, gamma, [lam - 1e-9] * 16, last.tolist())


@pytest.mark.parametrize(("gamma", "lam"), [(0.0, 0.95), (0.9, 1.0)])
def test_small_returns_under_a_large_critic_are_accurate(ops, gamma, lam):
    rewards, values = torch.full((2000,), 1e-3), torch.linspace(100, 0, 2000)
    expected = tensor(oracle.gae(rewards.tolist(), [0.0] * 2000, gamma, 1.0, 0.0))
    returns = ops.lambda_returns(rewards, values, gamma=gamma, lam=lam)
    assert_within(returns, expected, 1e-5 * 0.05)  # Of the change in value.


@pytest.mark.parametrize("length", [5, 8, 15, 24, 33, 70])
def test_every_run_of_unmasked_tokens(kernels, length):
    """Each way that padding on the left and right can lie against the vectors."""
    spans = torch.combinations(torch.arange(length + 1))
    steps = torch.arange(length)
    keep = (spans[:, :1] <= steps) & (steps < spans[:, 1:])
    rewards, values = torch.where(keep, torch.randn(2, *keep.shape), NAN)
    ends = {"truncated": torch.ones(len(keep)), "bootstrap_values": torch.randn(len(keep))}
    for lam in (0.9, 1.0):
        found = kernels.gae(rewards, values, keep, lam=lam, **ends)
        expected = reference.gae(rewards.double(), values.double(), keep, lam=lam, **ends)
        for x, y in zip(found, expected, strict=True):
            assert_within(x, y, 1e-5 * y.abs().amax(1, keepdim=True).clamp(min=1) * keep)


@pytest.mark.parametrize("length", [6, 200, 5000])
@pytest.mark.parametrize("lam", [0.0, 0.5])
@pytest.mark.parametrize("packed", [False, True])
def test_a_nan_stays_visible_and_in_its_row(ops, length, lam, packed):
    rewards = torch.ones(3, length)
    rewards[1, -2] = NAN
    offsets = torch.arange(4) * length if packed else None
    flat = rewards.flatten() if packed else rewards
    advantages, _ = ops.gae(flat, torch.ones_like(flat), lam=lam, cu_seqlens=offsets)
    expected = torch.zeros(3, length, dtype=torch.bool)
    expected[1, :-1] = True
    assert torch.equal(advantages.view(3, length).isnan(), expected)


def test_a_decayed_carry_is_not_dropped(ops):
    rewards = torch.zeros(6000, dtype=torch.float64)
    rewards[-1] = 1
    returns = ops.discounted_returns(rewards, gamma=0.9)
    assert math.isclose(returns[0], 0.9**5999, rel_tol=1e-10)
