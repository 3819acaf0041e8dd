"""The corners of each loss's formula."""

import math

import pytest
import torch
from torch import tensor

from tests import oracle
from tests.batches import NAN, assert_is, assert_within, tolerance


def with_gradient(function, x, *others, **options):
    """(result, gradient of the sum, stats)."""
    x = torch.as_tensor(x).requires_grad_()
    result = function(x, *map(torch.as_tensor, others), **options)
    loss, stats = result if isinstance(result, tuple) else (result, {})
    return loss, torch.autograd.grad(loss.sum(), x)[0], stats


def test_nan_under_padding(ops):
    kl, gradient, _ = with_gradient(ops.masked_kl, [-1, NAN], [-1.5, 0], [1, 0])
    assert_is(kl, 0.106531)
    assert_is(gradient, [0.393469, 0])


@pytest.mark.parametrize("logprob", [-101.0, -1e4, -math.inf])
def test_k3_overflows_behind_its_clamp(ops, logprob):
    kl, gradient, _ = with_gradient(ops.masked_kl, [logprob], [-1.0], clamp=10)
    assert_is(kl, 10)
    assert_is(gradient, [0])


def test_a_named_gradient_ignores_the_clamp(ops):
    kl, gradient, _ = with_gradient(ops.masked_kl, [-101.0], [-1.0], clamp=10, gradient="k2")
    assert_is(kl, 10)
    assert_is(gradient, [-100])


def test_an_overflowing_gradient_leaves_the_value_alone(ops):
    kl, _, _ = with_gradient(ops.masked_kl, [-101.0], [-1.0], estimator="k1", gradient="k3")
    assert_is(kl, -100)


@pytest.mark.parametrize("estimator", ["k2", "k3", "abs"])
def test_a_nan_reaches_the_gradient(ops, estimator):
    assert_is(with_gradient(ops.masked_kl, [NAN, 0], [0.0, 0], estimator=estimator)[1], [NAN, 0])


def test_the_clamp_keeps_the_gradient_at_its_edge(ops):
    options = {"estimator": "k1", "clamp": 2, "reduction": "none"}
    kl, gradient, _ = with_gradient(ops.masked_kl, [-3.0, -2, 2, 3], [0.0] * 4, **options)
    assert_is(kl, [-2, -2, 2, 2])
    assert_is(gradient, [0, 1, 1, 0])


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float32, 88.7), (torch.float64, 709.7)])
def test_k3_is_accurate_over_its_whole_range(ops, dtype, largest):
    sizes = torch.cat([torch.logspace(-7, 0, 400), torch.linspace(0.05, largest, 2000)]).to(dtype)
    d = torch.cat([sizes, -sizes, 1e6 * sizes, sizes[:1] * 0])
    expected = tensor([oracle.kl("k3", x) for x in d.tolist()], dtype=torch.float64)
    kl, gradient, _ = with_gradient(ops.masked_kl, d, torch.zeros_like(d), reduction="none")
    assert (kl >= 0).all()
    assert_within(kl, expected[:, 0], tolerance(dtype) * expected[:, 0])
    assert_within(gradient, expected[:, 1], tolerance(dtype) * expected[:, 1].abs())


def test_ppo_clips_only_moves_that_would_pay(ops):
    log_ratios = tensor([1.5, 0.5, 1.5, 0.5, 4.0, 1.25]).log()
    advantages = [1.0, 1, -1, -1, -1, 1]
    options = {"clip_high": 0.3, "dual_clip": 3.0, "reduction": "none"}
    loss, gradient, stats = with_gradient(
        ops.ppo_loss, log_ratios, [0.0] * 6, advantages, **options
    )
    assert_is(loss, [-1.3, -0.5, 1.5, 0.8, 3, -1.25])
    assert_is(gradient, [0, -0.5, 1.5, 0, 0, -1.25])
    assert list(stats) == [
        "tokens",
        "clip_fraction",
        "dual_clip_fraction",
        "approx_kl",
        "mean_log_ratio",
    ]
    assert_is(torch.stack(list(stats.values())), [6, 2 / 6, 1 / 6, 0.369321, 0.172346])


def test_a_ppo_tie_takes_the_unclipped_gradient(ops):
    _, gradient, stats = with_gradient(ops.ppo_loss, [0.0, 0], [0.0, 0], [2.0, -2], clip=0.0)
    assert_is(gradient, [-1, 1])
    assert stats["clip_fraction"] == stats["approx_kl"] == 0


def test_the_log_ratio_is_clamped_at_20(ops):
    logprobs = tensor([200.0, 20, -200], dtype=torch.float64)
    loss, gradient, stats = with_gradient(
        ops.ppo_loss, logprobs, [0.0] * 3, [-1.0, -1, 1], reduction="none"
    )
    assert_is(loss.abs().log(), [20, 20, -20])
    assert_is(gradient / math.exp(20), [0, 1, 0])
    assert gradient[2] == 0
    assert_is(stats["mean_log_ratio"], 20 / 3)


def test_packed_advantages_shaped_like_the_tokens_are_per_token(ops):
    zeros, options = torch.zeros(2), {"reduction": "none", "cu_seqlens": tensor([0, 2, 2])}
    assert_is(ops.ppo_loss(zeros, zeros, tensor([1.0, 2]), **options)[0], [-1, -2])
    assert_is(ops.ppo_loss(zeros, zeros, tensor([[1.0], [2]]), **options)[0], [-1, -1])


def test_value_clipping_and_its_ties(ops):
    # Clipped; moved the wrong way; exactly at the limit; a tie across the return.
    values, returns = [1.0, -1, 0.5, 1.5], [2.0, 2, 2, 1]
    loss, gradient, stats = with_gradient(
        ops.value_loss, values, [0.0] * 4, returns, clip=0.5, reduction="none"
    )
    assert_is(loss, [1.125, 4.5, 1.125, 0.125])
    assert_is(gradient, [0, -3, -1.5, 0.5])
    assert {key: value.item() for key, value in stats.items()} == {
        "tokens": 4,
        "clip_fraction": 0.25,
    }


def test_the_value_clip_defaults_to_a_fifth(ops):
    assert_is(ops.value_loss(tensor([1.0]), tensor([0.0]), tensor([1.2]))[0], 0.5)


def test_without_a_clip_old_values_have_no_effect(ops):
    loss, gradient, _ = with_gradient(ops.value_loss, [1.0], [NAN], [3.0], clip=None)
    assert_is(loss, 2)
    assert_is(gradient, [-2])


def test_a_large_critic_keeps_its_clipped_loss_accurate(ops):
    inputs = [tensor([x]) for x in (1000.3, 1000.0, 1000.31)]
    expected = oracle.value_loss(*(x.item() for x in inputs))[0]
    assert_within(ops.value_loss(*inputs)[0], expected, 1e-5 * expected)
