"""Worked examples of the policy losses after PPO's. test_losses.py checks them at every size."""

import math

import pytest
import torch
from torch import tensor

from tests import oracle
from tests.batches import assert_is, assert_within
from tests.calls import POLICY_LOSSES, REQUIRED


def terms_and_derivatives(op, logprobs, old, advantages, **options):
    x = tensor(logprobs).float().requires_grad_()
    terms, stats = op(
        x, tensor(old).float(), tensor(advantages).float(), reduction="none", **options
    )
    return terms, torch.autograd.grad(terms.sum(), x)[0], stats


def test_gspo_clips_a_row_as_one(ops):
    logprobs = [[0, math.log(4)]] * 3  # The ratios 1 and 4 have a geometric mean of 2.
    advantages = [[1, 1], [-1, -1], [1, -3]]
    found = terms_and_derivatives(ops.gspo_loss, logprobs, [[0, 0]] * 3, advantages, clip=0.5)
    assert_is(found[0], [[-1.5, -1.5], [2, 2], [-1.5, 6]])
    assert_is(found[1], [[0, 0], [2, 2], [0, 6]])
    assert_is(found[2]["clip_fraction"], 0.5)
    assert_is(found[2]["approx_kl"], (3 - math.log(4)) / 2)


@pytest.mark.parametrize("far", [50, 1000, math.inf])
def test_gspo_limits_the_rows_ratio(ops, far):
    logprobs = [[far, 0], [-far, 0]]
    terms, derivatives, _ = terms_and_derivatives(
        ops.gspo_loss, logprobs, [[0, 0]] * 2, [-1, 1], clip=0.2
    )
    assert_is(terms / tensor([[math.exp(20)], [math.exp(-20)]]), [[1, 1], [-1, -1]])
    assert not derivatives.any()


def test_cispo_keeps_a_clamped_tokens_gradient(ops):
    old = [-1 - math.log(ratio) for ratio in (4, 1, 0.25)]
    found = terms_and_derivatives(
        ops.cispo_loss, [-1] * 3, old, [1, 1, -1], max_ratio=2, min_ratio=0.5
    )
    assert_is(found[0], [2, 1, -0.5])
    assert_is(found[1], [-2, -1, 0.5])
    assert_is(found[2]["clip_fraction"], 2 / 3)


def test_sapo_at_a_ratio_of_one_is_the_policy_gradient(ops):
    terms, derivatives, stats = terms_and_derivatives(ops.sapo_loss, [-1, -1], [-1, -1], [1, -1])
    assert_is(terms, [-2, 2 / 1.05])
    assert_is(derivatives, [-1, 1])
    assert stats["clip_fraction"] == 0


@pytest.mark.parametrize("log_ratio", [-30, -19, 3, 19, 30])
def test_sapo_far_from_one(ops, log_ratio):
    terms, derivatives, _ = terms_and_derivatives(ops.sapo_loss, [log_ratio], [0], [-1])
    term, derivative, _ = oracle.sapo_loss(log_ratio, 0, -1)
    assert_within(terms, [term], 1e-5 * term)
    assert_within(derivatives, [derivative], 1e-5 * derivative)


@pytest.mark.parametrize(
    ("divergence", "dropped"), [("tv", [1, 0, 1, 0, 0, 0, 0]), ("kl", [1, 0, 1, 0, 0, 1, 1])]
)
def test_dppo_drops_by_the_change_in_probability(ops, divergence, dropped):
    # (p, q, A). The fifth has a ratio of 100 but hardly moves; the last two are near certain.
    cases = [(0.9, 0.4, 1), (0.9, 0.4, -1), (0.1, 0.6, -1), (0.1, 0.6, 1), (1e-2, 1e-4, 1)]
    cases += [(1, 0.9, 1), (0.81, 1, -1)]
    p, q, advantages = tensor(cases, dtype=torch.float64).T
    given = p.log().tolist(), q.log().tolist(), advantages.tolist()
    terms, derivatives, stats = terms_and_derivatives(
        ops.dppo_loss, *given, divergence=divergence, max_ratio=3
    )
    expected = -advantages * (p / q).clamp(max=3) * (1 - tensor(dropped))
    assert_within(derivatives, expected, 1e-6)
    assert_within(terms, expected * p.log(), 1e-5)
    assert_is(stats["clip_fraction"], sum(dropped) / 7)


@pytest.mark.parametrize("name", POLICY_LOSSES)
def test_on_policy_every_gradient_is_the_policy_gradient(ops, name):
    options = {"weights": tensor([2.0, 0.5]), **REQUIRED.get(name, {})}
    logprobs = [[-1, -2, -3]] * 2
    _, derivatives, stats = terms_and_derivatives(
        getattr(ops, name), logprobs, logprobs, [1, -4], **options
    )
    assert_is(derivatives, [[-2] * 3, [2] * 3])
    assert [stats[key] for key in ("clip_fraction", "approx_kl", "mean_log_ratio")] == [0, 0, 0]
