"""The scans whose factor changes from step to step: vtrace, per-step GAE and reverse_scan."""

import math
import warnings

import pytest
import torch
from torch import tensor

from rlhf_ext.ops.returns import _buffers
from tests import oracle
from tests.batches import NAN, Batch, assert_is, assert_within, tolerance
from tests.calls import arguments
from tests.ops.test_rollout_gae import BUFFERS, buffer_id

every_buffer = pytest.mark.parametrize(("shape", "dim"), BUFFERS, ids=buffer_id)


def sequences(x, dim):
    return x.detach().double().movedim(dim, -1).reshape(-1, x.shape[dim])


def largest(*rows):
    return torch.stack(rows).abs().amax((0, 2)).unsqueeze(-1)


def test_vtrace_by_hand(ops):
    ones, zeros, log_ratios = torch.ones(2), torch.zeros(2), tensor([4, 0.5]).log()
    caps = {"max_rho": 2, "max_c": 1, "max_advantage_rho": 3}
    found = ops.vtrace(ones, zeros, zeros, log_ratios, zeros, dim=0, gamma=0.5, **caps)
    assert_is(found[0], [3 * 1.25, 0.5])
    assert_is(found[1], [2 + 0.25, 0.5])


def test_on_policy_vtrace_is_gae(ops):
    given = arguments("rollout_gae")
    found = ops.vtrace(**given, log_ratios=torch.zeros(3, 9), lam=0.95)
    torch.testing.assert_close(found, ops.rollout_gae(**given))


@pytest.mark.parametrize("seed", range(4))
@every_buffer
@pytest.mark.mostly_slow
def test_against_the_loop(ops, shape, dim, seed):
    """Even seeds are V-trace, and odd ones GAE with a discount for each step."""
    batch, rate = Batch(shape, seed), [0.001, 0.05, 0.3, 0.001][seed]
    rewards, values = batch.real(torch.randn(shape)), batch.real(torch.randn(shape))
    terminated, truncated = torch.rand(shape) < rate, torch.rand(shape) < rate
    flags = [batch.flags(terminated), batch.flags(truncated)]
    if batch.choose(True, False) or len(shape) == 1:
        given = next_values = batch.real(torch.where(terminated, NAN, torch.randn(shape)))
    else:
        given = batch.real(torch.randn(shape).select(dim, 0))
        next_values = torch.cat([values.double(), given.double().unsqueeze(dim)], dim)
        next_values, flags = next_values.narrow(dim, 1, shape[dim]), flags[:1]
        truncated = torch.zeros(shape)
    options = {"gamma": batch.choose(0.99, 1.0), "lam": batch.choose(1.0, 0.9)}
    for key in [[], ["gamma"], ["lam"], ["gamma", "lam"]][seed]:
        options[key] = batch.real((1 - rate * torch.rand(shape)) * (torch.rand(shape) > rate))

    log_ratios, caps = torch.zeros(shape), {}
    if seed % 2:
        found = ops.rollout_gae(rewards, values, given, *flags, dim=dim, **options)
    else:
        log_ratios = batch.real(torch.randn(shape) * batch.choose(0.01, 1))
        caps = batch.choose({}, {"max_rho": 2, "max_c": 1.1}, {"max_advantage_rho": math.inf})
        found = ops.vtrace(rewards, values, given, log_ratios, *flags, dim=dim, **options, **caps)

    discounts = (x + torch.zeros(shape, dtype=torch.float64) for x in options.values())
    columns = (rewards, values, next_values, log_ratios, terminated, truncated, *discounts)
    rows = torch.stack([sequences(x, dim) for x in columns], -1).tolist()
    advantages, z = tensor([oracle.vtrace(r, **caps) for r in rows], dtype=torch.float64).unbind(1)
    returns = z + sequences(values, dim)
    bound = tolerance(batch.dtype) * largest(advantages, z, sequences(rewards, dim))
    assert found[0].dtype == found[1].dtype == batch.dtype
    assert_within(sequences(found[0], dim), advantages, bound)
    rounding = torch.finfo(batch.dtype).eps * returns.abs()
    assert_within(sequences(found[1], dim), returns, bound + rounding)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("log_ratio", [-1e-5, -3e-3])
def test_a_long_even_trace_does_not_drift(ops, dim, log_ratio):
    """Equal steps round the same way each time, which is the worst case."""
    ones = torch.ones(16, 5000).movedim(1, dim).contiguous()
    given = ones / 10, ones * 0, ones * 0, ones * log_ratio, ones * 0
    for gamma in (0.99, 1.0):
        steps = [(*(x[0, 0].item() for x in given), 0, gamma, 1)] * 5000
        expected = oracle.vtrace(steps)[1]
        found = ops.vtrace(*given, dim=dim, gamma=gamma)[1].select(1 - dim, 0)
        assert_within(found, expected, 1e-5 * expected[0])


@pytest.mark.parametrize("name", ["gamma", "lam"])
@pytest.mark.parametrize("bad", [1.5, -0.5, NAN])
def test_a_bad_discount_at_one_step(ops, name, bad):
    ones, discount = torch.ones(4), {name: tensor([1, 1, bad, 1])}
    given = ones, ones, ones, tensor([1, 0, 0, 0])
    if ops.raises:
        with pytest.raises(ValueError, match=rf"{name} must be in \[0, 1\], got {bad}"):
            ops.rollout_gae(*given, dim=0, **discount)
    else:
        found = ops.rollout_gae(*given, dim=0, **discount)[0]
        assert found.isnan().tolist() == [False, True, True, False]


def test_a_discount_of_zero_ends_an_episode(ops):
    given = tensor([1, NAN]), torch.zeros(2), tensor([NAN, 0]), torch.zeros(2)
    assert_is(ops.rollout_gae(*given, dim=0, gamma=tensor([0.0, 1]))[0], [1, NAN])


def test_probabilities_as_flags_end_every_step_and_warn_once(ops, monkeypatch):
    monkeypatch.setattr(_buffers, "_warned_of_fractions", False)
    ones = torch.ones(3, 2)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        ops.rollout_gae(ones, ones, ones, ones, dim=0)
        assert seen == []
        for _ in range(2):
            assert not ops.rollout_gae(ones, ones, ones, ones / 100, dim=0)[0].any()
    assert ["gamma for each step" in str(w.message) for w in seen] == [True] * ops.raises
    assert all(w.filename == __file__ for w in seen)


@pytest.mark.parametrize("seed", range(3))
@every_buffer
def test_reverse_scan_and_its_gradients_against_the_loop(ops, shape, dim, seed):
    batch = Batch(shape, seed)
    spread, rate = [(0.05, 0.01), (0, 0.001), (1.0, 0.3)][seed]
    terms = batch.real(torch.randn(shape)).requires_grad_()
    factors = (1 - 2 * spread * torch.rand(shape)) * (torch.rand(shape) > rate)
    factors = batch.real(factors).requires_grad_()
    z = ops.reverse_scan(terms, factors, dim=dim)
    upstream = torch.randn(shape).to(z.dtype)
    found = [z, *torch.autograd.grad(z, (terms, factors), upstream)]

    def scan(*pair):
        rows = zip(*(x.tolist() for x in pair), strict=True)
        return tensor([oracle.reverse_scan(*row) for row in rows], dtype=torch.float64)

    def later(x):
        return torch.nn.functional.pad(x[:, 1:], (0, 1))

    a, k, g = (sequences(x, dim) for x in (terms, factors, upstream))
    values, of_terms = scan(a, k), scan(g.flip(1), later(k.flip(1))).flip(1)
    assert [x.dtype for x in found] == [batch.dtype, terms.dtype, factors.dtype]
    for x, y in zip(found, (values, of_terms, of_terms * later(values)), strict=True):
        storage = torch.finfo(x.dtype)
        bound = tolerance(batch.dtype) * largest(y) + storage.eps * (y.abs() + storage.tiny)
        assert_within(sequences(x, dim), y, bound)


@pytest.mark.parametrize("length", [8, 300, 4200])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("spoiled", [0, 1], ids=["terms", "factors"])
def test_no_nan_crosses_a_factor_of_zero(ops, length, dim, spoiled):
    given, cut = torch.full((2, 2, length), 0.5), length // 2
    given[1, :, cut], given[spoiled, :, -2] = 0, NAN
    leaves = [x.movedim(1, dim).contiguous().requires_grad_() for x in given]
    z = ops.reverse_scan(*leaves, dim=dim)
    assert sequences(z, dim)[1].isnan().tolist() == [cut < t < length - 1 for t in range(length)]
    gradients = torch.autograd.grad(z.narrow(dim, 0, cut + 1).sum(), leaves)
    assert all(x.narrow(dim, 0, cut + 1).isfinite().all() for x in gradients)


@pytest.mark.parametrize("dim", [0, -1])
def test_first_and_second_derivatives_also_at_a_cut(ops, dim):
    terms, factors = torch.randn(2, 3, 5, dtype=torch.float64)
    factors[1, 2] = 0
    leaves = terms.requires_grad_(), factors.requires_grad_()
    assert torch.autograd.gradcheck(lambda *x: ops.reverse_scan(*x, dim=dim), leaves)
    assert torch.autograd.gradgradcheck(lambda *x: ops.reverse_scan(*x, dim=dim), leaves)


@pytest.mark.parametrize("length", [1, 2, 3, 4, 8])
def test_a_nan_in_the_last_factor_reaches_every_step(ops, length):
    terms, factors = torch.ones(2, length)
    factors[-1] = torch.nan
    assert ops.reverse_scan(terms, factors, dim=0).isnan().all()
