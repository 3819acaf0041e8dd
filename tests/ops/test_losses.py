"""What the per-token losses share."""

import math

import pytest
import torch
from torch import tensor

from tests import oracle
from tests.batches import (
    CASES,
    NAN,
    REDUCTIONS,
    Batch,
    assert_is,
    assert_within,
    case_id,
    tolerance,
)
from tests.calls import LOSS_INPUTS, POLICY_LOSSES, REQUIRED, every_loss

INPUTS = {name: len(LOSS_INPUTS[name]) for name in LOSS_INPUTS}

# The loop takes far longer than the ops, and is the same for every back end.
_BY_THE_LOOP = {}

every_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def call(ops, name, *args, **kwargs):
    """(loss, stats), also for the losses that have no statistics."""
    result = getattr(ops, name)(*args, **REQUIRED.get(name, {}) | kwargs)
    return result if isinstance(result, tuple) else (result, {})


def draw_options(name, batch):
    if name == "masked_kl":
        return {
            "estimator": batch.choose("k3", "k1", "k2", "abs"),
            "gradient": batch.choose(None, None, "k1", "k2", "k3", "abs"),
            "clamp": batch.choose(None, 0.25),
        }
    if name == "ppo_loss":
        return {
            "clip": batch.choose(0.2, 0.1),
            "clip_high": batch.choose(None, 0.28),
            "dual_clip": batch.choose(None, 1.5),
        }
    if name == "gspo_loss":
        return {"clip": batch.choose(0.01, 0.2), "clip_high": batch.choose(None, 0.003)}
    if name == "cispo_loss":
        return {"max_ratio": batch.choose(1.3, math.inf), "min_ratio": batch.choose(0.0, 0.8)}
    if name == "sapo_loss":
        return {"tau_positive": batch.choose(1.0, 0.3), "tau_negative": batch.choose(1.05, 2)}
    if name == "dppo_loss":
        return {
            "clip": batch.choose(0.2, 0.05),
            "clip_high": batch.choose(None, 0.1),
            "divergence": batch.choose("tv", "kl"),
            "max_ratio": batch.choose(None, 1.5),
        }
    # Limits that float32 holds exactly: bfloat16 inputs land on them often.
    return {"clip": batch.choose(0.25, 0.5, None)} if name == "value_loss" else {}


def by_the_loop(name, batch, columns, options, reduction, normalizer):
    """The weighted terms and derivatives, their number, and each statistic's mean and size."""
    rows = []
    for columns_of_row in zip(*map(batch.split, columns), strict=True):
        row, own = list(zip(*columns_of_row, strict=True)), dict(options)
        if name == "gspo_loss":
            own["row_mean"] = math.fsum(token[0] - token[1] for token in row) / max(len(row), 1)
        rows.append([getattr(oracle, name)(*token, **own) for token in row])
    counts = [len(row) for row in rows]
    weights = batch.per_row(oracle.row_weights(counts, reduction, normalizer and float(normalizer)))
    terms, derivatives = (batch.join([[token[i] for token in row] for row in rows]) for i in (0, 1))
    stats, means = [token[2] for row in rows for token in row], {}
    for key in stats[0] if stats else ():
        each = [token[key] / len(stats) for token in stats]
        means[key] = math.fsum(each), math.fsum(map(abs, each))
    return terms * weights, derivatives * weights, len(stats), means


def check_against_loop(ops, name, batch, reduction):
    inputs = [batch.tokens(0.4) for _ in range(INPUTS[name])]
    options = draw_options(name, batch)
    if name == "dppo_loss":  # It takes them for probabilities.
        inputs[:2] = (batch.real(-x.abs()) for x in inputs[:2])
    if name in POLICY_LOSSES and batch.choose(False, True):
        inputs.append(batch.tokens())  # The weights.
    columns = list(inputs)
    for k in range(2, len(inputs) if name in POLICY_LOSSES else 0):
        if batch.choose(False, True) and batch.row_shape != batch.shape:
            per_row = torch.randn(batch.row_shape)
            inputs[k] = per_row.unsqueeze(-1) if batch.choose(True, False) else per_row
            columns[k] = batch.per_row(per_row.flatten().tolist())
    extra = {"weights": inputs.pop()} if len(inputs) > INPUTS[name] else {}
    normalizer = None
    if reduction not in ("none", "sum"):
        normalizer = batch.choose(None, None, 7, 2.5, tensor(7), tensor(2.5).double())

    x = inputs[0].requires_grad_()
    shared = {"reduction": reduction, "normalizer": normalizer, "cu_seqlens": batch.cu_seqlens}
    loss, stats = call(ops, name, *inputs, batch.mask, **options, **extra, **shared)
    upstream = batch.tokens().detach().to(loss.dtype) if reduction == "none" else tensor(1.5)
    (gradient,) = torch.autograd.grad(loss, x, upstream.to(loss.dtype))

    key = name, batch.key, reduction
    if key not in _BY_THE_LOOP:
        _BY_THE_LOOP[key] = by_the_loop(name, batch, columns, options, reduction, normalizer)
    terms, derivatives, count, means = _BY_THE_LOOP[key]

    wide = any(t.dtype == torch.float64 for t in [*inputs, *extra.values()])
    assert loss.dtype == (torch.float64 if wide else torch.float32)
    error = tolerance(loss.dtype)
    if reduction == "none":
        # A clipped value error is a difference, and may cancel; its square's error is of that size.
        floor = error * 1e-2 * batch.keep * (name == "value_loss")
        assert_within(loss, terms, error * terms.abs() + floor)
    else:
        assert_within(loss, terms.sum(), error * terms.abs().sum())

    expected = torch.where(batch.keep, derivatives * upstream.double(), 0)
    storage = torch.finfo(x.dtype)
    rounding = storage.eps * (expected.abs() + storage.smallest_normal) * batch.keep
    assert gradient.dtype == x.dtype
    assert_within(gradient, expected, error * expected.abs() + rounding)

    for key, value in stats.items():
        assert (value.shape, value.dtype, value.requires_grad) == ((), loss.dtype, False)
        if key == "tokens":
            assert value == count
        else:
            mean, size = means[key] if count else (0, 0)
            assert_within(value, mean, error * size)


@every_loss
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_every_size_against_the_loop(ops, name, case, seed):
    """Seed 0 goes row by row; the other draws a reduction, and most of those join the rows."""
    batch = Batch(case, seed and seed + list(INPUTS).index(name))
    check_against_loop(ops, name, batch, batch.choose("seq_mean_token_mean", *REDUCTIONS))


@every_loss
@every_reduction
@pytest.mark.parametrize("case", [(37,), (2, 3, 10), (3, 140), [0, 9, 30, 0, 1]], ids=case_id)
@pytest.mark.mostly_slow
def test_every_option_against_the_loop(ops, name, reduction, case):
    for seed in range(6):
        check_against_loop(
            ops, name, Batch(case, seed + 6 * REDUCTIONS.index(reduction)), reduction
        )


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("sum", 10), ("token_mean", 2.5), ("seq_mean_token_mean", 3), ("seq_mean_token_sum", 5)],
)
def test_the_reductions(ops, reduction, expected):
    x = tensor([[4, NAN, NAN], [1, 2, 3], [NAN, NAN, NAN]])
    assert_is(ops.masked_reduce(x, ~x.isnan(), reduction=reduction), expected)


@every_loss
@every_reduction
def test_nothing_unmasked(ops, name, reduction):
    x = torch.full((2, 5), NAN, requires_grad=True)
    others = [x.detach()] * (INPUTS[name] - 1)
    loss, stats = call(ops, name, x, *others, torch.zeros(2, 5), reduction=reduction)
    loss.sum().backward()
    assert all((result == 0).all() for result in (loss, x.grad, *stats.values()))


@every_loss
@pytest.mark.parametrize("zero", [0, tensor(0)], ids=["number", "tensor"])
def test_a_normalizer_of_zero(ops, name, zero):
    x = tensor([1.0, NAN], requires_grad=True)
    loss, _ = call(ops, name, x, *[torch.zeros(2)] * (INPUTS[name] - 1), normalizer=zero)
    loss.backward()
    assert_is(loss, 0)
    assert_is(x.grad, [0, 0])


def test_gradient_accumulation(ops):
    halves = tensor([4.0]), tensor([1.0, 1, 1])
    assert_is(sum(ops.masked_reduce(x, normalizer=4) for x in halves), 1.75)


@every_loss
@pytest.mark.parametrize("reduction", REDUCTIONS[2:])
def test_micro_batches_add_up(ops, name, reduction):
    tensors = [*torch.randn(INPUTS[name], 7, 9, dtype=torch.float64), torch.rand(7, 9) < 0.6]
    tensors[-1][2] = False
    count = tensors[-1].sum() if reduction == "token_mean" else tensors[-1].any(-1).sum()
    whole, _ = call(ops, name, *tensors, reduction=reduction)
    pieces = zip(*(t.split([1, 4, 2]) for t in tensors), strict=True)
    total = sum(call(ops, name, *p, reduction=reduction, normalizer=count)[0] for p in pieces)
    assert_within(total, whole, 1e-13)


@every_loss
def test_a_real_nan_in_any_input_stays_visible(ops, name):
    options = {"masked_kl": {"clamp": 1.0}, "ppo_loss": {"dual_clip": 2.0}}.get(name, {})
    for which in range(INPUTS[name]):
        # Far enough apart that every clamp is at work.
        inputs = [torch.full((3,), value) for value in (30.0, 0.0, -1.0)[: INPUTS[name]]]
        inputs[which][1] = NAN
        terms, _ = call(ops, name, *inputs, reduction="none", **options)
        whole_row = name == "gspo_loss" and which < 2
        assert terms.isnan().tolist() == [whole_row, True, whole_row]
        assert call(ops, name, *inputs, **options)[0].isnan()


@every_loss
def test_an_overflowed_upstream_gradient_spares_masked_tokens(ops, name):
    x = tensor([0.1, 0.1], requires_grad=True)
    loss, _ = call(ops, name, x, *[-torch.ones(2) / 20] * (INPUTS[name] - 1), tensor([1, 0]))
    loss.backward(tensor(math.inf))
    assert not x.grad[0].isfinite()
    assert x.grad[1] == 0


def test_a_long_sum_of_equal_terms(ops):
    """Equal terms round the same way each time, which is the worst case for a running sum."""
    x = torch.full((300_000,), 0.1)
    assert_within(ops.masked_reduce(x), x[0], 1e-6)


@pytest.mark.parametrize("reduction", ["row_sum", "row_mean"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", [*CASES, (9,), (2, 3, 10), (4, 0)], ids=case_id)
@pytest.mark.mostly_slow
def test_a_number_for_each_row(ops, reduction, case, seed):
    batch = Batch(case, seed)
    x = batch.tokens().requires_grad_()
    found = ops.masked_reduce(x, batch.mask, reduction=reduction, cu_seqlens=batch.cu_seqlens)
    rows = batch.split(x)
    weights = [1 / max(len(row), 1) if reduction == "row_mean" else 1 for row in rows]
    sums, sizes = (
        tensor(
            [w * math.fsum(map(f, row)) for w, row in zip(weights, rows, strict=True)],
            dtype=torch.float64,
        ).view(batch.row_shape)
        for f in (float, abs)
    )
    assert_within(found, sums, tolerance(batch.dtype) * sizes)
    # An empty row's gradient reaches no token.
    upstream = torch.randn(batch.row_shape, dtype=found.dtype).masked_fill(sizes == 0, NAN)
    expected = batch.per_row(
        [w * g for w, g in zip(weights, upstream.flatten().tolist(), strict=True)]
    )
    storage = torch.finfo(x.dtype)
    for graph in (False, True):
        (gradient,) = torch.autograd.grad(found, x, upstream, True, graph)
        assert_within(
            gradient, expected, 2 * storage.eps * (expected.abs() + storage.tiny) * batch.keep
        )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("case", [(3, 140), [0, 9, 30, 0, 1]], ids=case_id)
def test_the_kl_weighted_by_the_ratio(ops, case, seed):
    batch = Batch(case, seed)
    x, ref, old = (
        batch.tokens(0.4).requires_grad_(),
        batch.tokens(0.4),
        batch.tokens(batch.choose(0.4, 12)),
    )
    options, layout = (
        draw_options("masked_kl", batch),
        {"reduction": "none", "cu_seqlens": batch.cu_seqlens},
    )
    terms = ops.masked_kl(x, ref, batch.mask, old_logprobs=old, **options, **layout)

    def by_hand(logprob, ref, old):
        value, derivative, _ = oracle.masked_kl(logprob, ref, **options)
        ratio = math.exp(min(max(logprob - old, -20), 20))
        both = derivative + value * (abs(logprob - old) <= 20)
        return ratio * value, ratio * both, ratio * (abs(value) + abs(derivative))

    rows = [list(map(by_hand, *row)) for row in zip(*map(batch.split, (x, ref, old)), strict=True)]
    values, derivatives, sizes = (
        batch.join([[t[i] for t in row] for row in rows]) for i in range(3)
    )
    assert_within(terms, values, tolerance(terms.dtype) * values.abs())
    (gradient,) = torch.autograd.grad(terms.sum(), x)
    rounded, storage = derivatives.to(x.dtype).double(), torch.finfo(x.dtype)
    finite = rounded.isfinite()  # float16 overflows.
    bound = tolerance(terms.dtype) * sizes + storage.eps * (rounded.abs() + storage.tiny)
    assert_within(gradient[finite], rounded[finite], bound[finite])


def test_the_weighted_k3s_gradient_does_not_cancel(kernels):
    logprobs = tensor([-15.0], requires_grad=True)
    kernels.masked_kl(logprobs, tensor([-0.5]), old_logprobs=logprobs.detach()).backward()
    assert_is(logprobs.grad, [-14.5])
