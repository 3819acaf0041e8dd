"""token_divergence against a float64 loop, and linear_divergence against that of whole logits."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import rlhf_ext
from rlhf_ext.ops import divergence_and_entropy
from rlhf_ext.ops.output_layer import _plan
from rlhf_ext.ops.vocabulary import Divergence, Partial
from tests import oracle
from tests.batches import NAN, REALS, Batch, assert_is, assert_within, case_id, tolerance
from tests.calls import KINDS, arguments, assert_same_bits, results
from tests.ops.test_linear import (
    VOCABULARY,
    exact_sums,
    products_of,
    rows_multiplied,
    shrink,
    with_mean_0,
)
from tests.ops.test_vocabulary import SHAPES, assert_gradient, draw_logits, kept_rows, spread

INF = math.inf
every_kind = pytest.mark.parametrize("kind", KINDS)
# The loop takes far longer than the ops, and is the same for every back end.
by_the_loop = functools.cache(oracle.divergence)


def check_against_loop(ops, batch, logits, teacher, **options):
    found = ops.token_divergence(logits.requires_grad_(), teacher, batch.mask, **options)
    (gradient,) = torch.autograd.grad(found.sum(), logits)
    pairs = zip(kept_rows(batch, logits), kept_rows(batch, teacher), strict=True)
    exact = [by_the_loop(tuple(x), tuple(y), **options) for x, y in pairs]
    values, sizes, derivatives, derivative_sizes = (
        spread(batch, [e[i] for e in exact], logits if i > 1 else found) for i in range(4)
    )
    wide = torch.float64 in (logits.dtype, teacher.dtype)
    assert found.dtype == (torch.float64 if wide else torch.float32)
    assert (found >= 0).all()
    # The loop itself subtracts log-probabilities, each rounded in float64.
    assert_within(found, values, tolerance(found.dtype) * sizes + 1e-14 * batch.keep)
    by_the_loop_itself = 1e-14 / tolerance(found.dtype) * (derivative_sizes > 0)
    assert_gradient(gradient, derivatives, derivative_sizes + by_the_loop_itself, found.dtype)


@every_kind
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES[::2], ids=case_id)
def test_against_the_loop(ops, kind, shape, seed):
    """Most teachers here nearly agree with the student, and both rule out some ids."""
    batch = Batch(shape[:-1], seed)
    logits = draw_logits(batch, shape[-1])
    teacher = draw_logits(batch, shape[-1], around=logits)
    options = {"beta": batch.choose(0.5, 0.01, 0.999), "temperature": batch.choose(1.0, 0.7, 2.0)}
    check_against_loop(ops, batch, logits, teacher, kind=kind, **options)


@every_kind
@pytest.mark.parametrize("size", [7, 300, 4099])
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.5},
        {"teacher_scale": 0.125, "scale": 0.3},
        {"softcap": 5.0},
        {"teacher_softcap": 3.0, "scale": 2.0},
        {"softcap": 30.0, "teacher_softcap": 20.0, "teacher_scale": 1.5},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_side_has_its_own_scale_and_cap(ops, kind, size, options):
    batch = Batch((1, 3), 0)
    logits, teacher = (3 * torch.randn(2, 1, 3, size)).to(REALS[size % 3])
    check_against_loop(ops, batch, logits, teacher, kind=kind, temperature=0.7, **options)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("teachers", REALS, ids=str)
@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_every_skew_between_two_dtypes(ops, kind, dtype, teachers):
    batch = Batch((1, 9), 0)
    batch.keep[:], batch.mask = True, None
    logits = (3 * torch.randn(1, 9, 74)).to(dtype)[..., :73]
    check_against_loop(ops, batch, logits, (logits + torch.randn(1, 9, 73)).to(teachers), kind=kind)


@pytest.mark.parametrize(
    ("kind", "value", "slope"),
    [
        ("reverse_kl", 0.192745, 0.221807),
        ("forward_kl", 0.223144, 0.3),
        ("jsd", 0.039580, 0.050027),
    ],
)
def test_by_hand(ops, kind, value, slope):
    logits = tensor([0.8, 0.2]).log().requires_grad_()
    found = ops.token_divergence(logits, torch.zeros(2), kind=kind, beta=0.25)
    found.backward()
    assert_is(found, value)
    assert_is(logits.grad, [slope, -slope])


@pytest.mark.parametrize("size", [3, 700, 20_000])
@pytest.mark.parametrize("kind", ["one_kl", "jsd"])
@pytest.mark.parametrize("student_rules_out", [False, True])
def test_minus_infinity_on_one_side(ops, size, kind, student_rules_out):
    """Whole tiles, threads and parts of that side see nothing else."""
    batch = Batch((1, 1), 0)
    batch.keep[:], batch.mask = True, None
    full, sparse = torch.randn(1, 1, size), torch.full((1, 1, size), -INF)
    sparse[..., [size // 2, size - 1]] = torch.randn(2)
    pair = (sparse, full) if student_rules_out else (full, sparse)
    finite, infinite = KINDS[:2] if student_rules_out else KINDS[1::-1]
    assert ops.token_divergence(*pair, kind=infinite) == INF
    check_against_loop(ops, batch, *pair, kind=kind if kind == "jsd" else finite, beta=0.3)


def test_an_infinite_forward_kl_has_a_finite_gradient(ops):
    logits = tensor([0, 0, -INF], requires_grad=True)
    ops.token_divergence(logits, torch.zeros(3), kind="forward_kl").backward()
    assert_is(logits.grad, [1 / 6, 1 / 6, 0])


def test_distributions_that_share_nothing_have_the_largest_jsd(ops):
    found = ops.token_divergence(tensor([0, -INF]), tensor([-INF, 0]), kind="jsd", beta=0.25)
    assert_is(found, -0.25 * math.log(0.25) - 0.75 * math.log(0.75))


@every_kind
def test_equal_logits_give_exactly_0(kernels, kind):
    logits = (5 * torch.randn(3, 5000) - 100).requires_grad_()
    found = kernels.token_divergence(logits, logits.detach(), kind=kind, temperature=0.7)
    assert not found.any()
    assert not torch.autograd.grad(found.sum(), logits)[0].any()


@every_kind
@pytest.mark.parametrize("size", [3, 300, 20_000])
@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_bad_logit_shows_at_its_own_position_only(ops, kind, size, bad):
    good = torch.randn(5, size)
    logits = good.clone()
    logits[0, 0] = logits[1, size // 2] = logits[2, -1] = bad
    logits[3] = -INF
    for pair in ((logits, good), (good, logits)):
        assert ops.token_divergence(*pair, kind=kind).isnan().tolist() == [True] * 4 + [False]


@every_kind
@pytest.mark.parametrize("name", ["token_divergence", "linear_divergence"])
def test_first_and_second_derivatives(ops, kind, name):
    given = arguments(name, (1, 3), torch.float64, vocabulary=3) | {"kind": kind, "softcap": 2.0}
    first = (5 * given.pop(key := next(iter(given)))).requires_grad_()

    def function(x):
        return getattr(ops, name)(**given, **{key: x})

    assert torch.autograd.gradcheck(function, first)
    assert torch.autograd.gradgradcheck(function, first, fast_mode=True)


@every_kind
@pytest.mark.parametrize("apart", [1e-4, 3])
def test_the_sums_merge_across_tiles_and_shards(kernels, kind, apart):
    logits = 3 * torch.randn(5, 301, device=kernels.device) - 100
    logits[0, :7] = -INF  # All of one slice.
    teacher, mask = logits + apart * torch.randn_like(logits), logits[:, -1] < logits[:, -1].max()
    mask[0], spans = True, [slice(0, 7), slice(7, 200), slice(200, 301)]

    def over(formula, span, earlier=None):
        return formula.against(teacher[:, span]).forward(logits[:, span], None, earlier)

    def tiled(formula):
        return functools.reduce(lambda earlier, span: over(formula, span, earlier), spans, None)

    def sharded(formula):
        every = torch.stack([over(formula, span).state[0] for span in spans])
        return over(formula, slice(0), Partial((), (every,)))

    pairs = zip(logits.tolist(), teacher.tolist(), strict=True)
    terms = tensor([oracle.divergence(*pair, kind)[:2] for pair in pairs], dtype=torch.float64)
    exact, sizes = terms.T * mask.cpu()
    formula = Divergence(None, mask, None, KINDS.index(kind), 0.5, 1.0, 0.0, 1.0, 0.0)
    for merged in (tiled, sharded):
        found = merged(formula.after(merged(formula)) if formula.reads_twice() else formula)
        assert_within(found.results[0].cpu(), exact, tolerance(torch.float32) * sizes)


# Positions in a chunk, and those whose logits are kept: all, some or none.
@pytest.mark.parametrize(("rows", "kept"), [(100, 60), (40, 11), (8, 17), (8, 0)])
@pytest.mark.parametrize("seed", range(18))
def test_from_hidden_states(ops, monkeypatch, rows, kept, seed):
    batch = Batch((3, 9), seed)
    shrink(monkeypatch, rows, batch.choose(VOCABULARY, 8, 16))
    monkeypatch.setattr(_plan, "DROP_ABOVE", batch.choose(0, 1000))
    keep, layers = batch.keep.unsqueeze(-1), []
    for width in (4, 6):
        hidden = batch.real(torch.where(keep, exact_sums(3, 9, width), NAN))
        bias = batch.choose(batch.real(exact_sums(VOCABULARY)), None)
        layers.append([hidden, batch.real(with_mean_0(VOCABULARY, width)), bias])
    options = {"kind": KINDS[seed % 3], "beta": 0.3, "temperature": batch.choose(1.0, 1.5)}
    options |= batch.choose({}, {"scale": 0.5, "teacher_softcap": 5.0}, {"softcap": 4.0})
    own = {"float32_logits": batch.choose(False, True), "allow_sync": batch.choose(True, False)}
    own["keep_bytes"] = kept * VOCABULARY * 4
    trained = batch.choose(3, 3, 1)
    upstream = (torch.randn(3, 9) * (torch.rand(3, 9) < 0.7)).masked_fill(~batch.keep, NAN)

    def outcome(function, student, teacher):
        leaves = [x.requires_grad_() for x in student[:trained] if x is not None]
        found = function(student, teacher)
        for _ in range(2):  # What was kept must outlive a backward.
            gradients = torch.autograd.grad(found, leaves, upstream.to(found), retain_graph=True)
        return found.detach(), *gradients

    def fused(student, teacher):
        biases = {"bias": student[2], "teacher_bias": teacher[2]}
        return ops.linear_divergence(
            *student[:2], *teacher[:2], batch.mask, **biases, **options, **own
        )

    def unfused(*both):
        logits = [F.linear(hidden.where(keep, 0), *rest) for hidden, *rest in both]
        return rlhf_ext.reference.token_divergence(*logits, batch.keep, **options)

    found = outcome(fused, *layers)
    wide = [[None if x is None else x.detach().double() for x in layer] for layer in layers]
    expected = outcome(unfused, *wide)
    hidden = layers[0][0]
    error = tolerance(torch.promote_types(hidden.dtype, torch.float32))
    in_float64 = any(x is not None and x.dtype == torch.float64 for x in (*layers[0], *layers[1]))
    assert found[0].dtype == (torch.float64 if in_float64 else torch.float32)
    assert_within(found[0], expected[0], error * (expected[0] + 0.1) * batch.keep)
    for gradient, wanted in zip(found[1:], expected[1:], strict=True):
        rounding = 2 * max(torch.finfo(x.dtype).eps for x in (gradient, hidden))
        assert_within(gradient, wanted, (error + rounding) * wanted.abs().max())
    assert not found[1][~batch.keep].any()


@every_kind
@pytest.mark.parametrize("kept", [0, 9])
def test_a_bias_of_minus_infinity_rules_ids_out(ops, monkeypatch, kind, kept):
    shrink(monkeypatch, 8, 8)
    given = arguments("linear_divergence", vocabulary=VOCABULARY) | {"kind": kind}
    keys = ("weight", "bias", "teacher_weight", "teacher_bias")
    rest = given | {key: given[key][20:] for key in keys}
    expected = results(rlhf_ext.reference.linear_divergence, "linear_divergence", rest)
    given["bias"][:20] = given["teacher_bias"][:20] = -INF
    given["keep_bytes"] = kept * VOCABULARY * 4
    value, bias, weight, hidden = results(ops.linear_divergence, "linear_divergence", given)
    torch.testing.assert_close([value, bias[20:], weight[20:], hidden], expected)
    assert not weight[:20].any()


@pytest.mark.parametrize(
    ("kept", "trained", "products"),
    [(0, 3, 20 + 4 * 5), (4, 3, 20 + 2 * 5 + 2 * 3), (30, 3, 20 + 2 * 5), (0, 1, 30), (30, 1, 30)],
)
@pytest.mark.parametrize("kind", ["reverse_kl", "jsd"])
def test_idle_and_kept_positions_are_left_out_of_the_products(
    kernels, monkeypatch, kind, kept, trained, products
):
    given = arguments("linear_divergence", (3, 10), device=kernels.device, vocabulary=VOCABULARY)
    given |= {"teacher_hidden": given["hidden"] + 1, "teacher_weight": -given["weight"]}
    found = products_of(
        rlhf_ext.linear_divergence, given | {"kind": kind}, kept, trained, monkeypatch
    )
    assert found == products


@pytest.mark.parametrize(("columns", "products"), [(VOCABULARY, 4), (8, 5)])
def test_in_float16_only_a_call_of_one_tile_keeps_the_teachers_logits(
    kernels, monkeypatch, columns, products
):
    shrink(monkeypatch, 100, columns)
    layers = [torch.randn(rows, 4).to(kernels.device).half() for rows in (27, VOCABULARY) * 2]
    leaves = [x.requires_grad_() for x in layers[:2]]
    assert (
        rows_multiplied(lambda: rlhf_ext.linear_divergence(*layers).sum(), leaves) == 27 * products
    )


@pytest.mark.parametrize("kept", [0, 9, 100])
@pytest.mark.parametrize("trained", [1, 3])
@pytest.mark.parametrize("drop_above", [0, 10**9])
def test_a_position_with_no_gradient_may_hold_anything(
    kernels, monkeypatch, kept, trained, drop_above
):
    shrink(monkeypatch, 100, 16)
    monkeypatch.setattr(_plan, "DROP_ABOVE", drop_above)
    given = arguments("linear_divergence", vocabulary=VOCABULARY)
    given |= {"mask": None, "keep_bytes": kept * VOCABULARY * 4}
    upstream = torch.randn(3, 9) * (torch.rand(3, 9) < 0.5)

    def gradients(**changes):
        own = given | changes
        leaves = [own[key].requires_grad_() for key in ("hidden", "weight", "bias")[:trained]]
        return torch.autograd.grad(kernels.linear_divergence(**own), leaves, upstream)

    idle = (upstream == 0).unsqueeze(-1)
    spoiled = {key: given[key].masked_fill(idle, NAN) for key in ("hidden", "teacher_hidden")}
    assert_same_bits(gradients(**spoiled), gradients())


def test_both_weights_are_centred_before_their_cast(ops):
    """bfloat16 holds these weights only once the 1,001 is taken off."""
    hidden, weights = exact_sums(2, 9, 4), [with_mean_0(VOCABULARY, 4) for _ in range(2)]
    expected = rlhf_ext.reference.linear_divergence(hidden[0], weights[0], hidden[1], weights[1])
    with torch.autocast(ops.device.type, torch.bfloat16):
        found = ops.linear_divergence(hidden[0], weights[0] + 1001, hidden[1], weights[1] - 1001)
    assert_within(found, expected, 1e-5)


def test_a_loss_scale_saves_small_float16_gradients(kernels, monkeypatch):
    shrink(monkeypatch, 8, 8)
    weight = (torch.arange(VOCABULARY) == 0)[:, None].half().requires_grad_()
    hidden = torch.full(
        (9, 1), 18.0
    ).half()  # The other ids have p = 1.5e-8, and the teacher's less.
    options = {"kind": "forward_kl", "keep_bytes": 10**6}
    found = kernels.linear_divergence(hidden, weight, 2 * hidden, weight.detach(), **options)
    (gradient,) = torch.autograd.grad(4096 * found.sum(), weight)
    assert gradient[1].item() == pytest.approx(4096 * 9 * 18 * math.exp(-18), rel=5e-3)


@every_kind
@pytest.mark.parametrize("kept", [0, 9, 100])
@pytest.mark.parametrize(
    "as_if", ["linear_divergence", "token_divergence"], ids=["trained", "frozen"]
)
def test_the_students_entropy_comes_from_the_same_tiles(kernels, monkeypatch, kind, kept, as_if):
    shrink(monkeypatch, 100, 16 if kept < 100 else VOCABULARY)
    given = arguments("linear_divergence", device=kernels.device, vocabulary=VOCABULARY)
    given |= {"kind": kind, "keep_bytes": kept * VOCABULARY * 4}
    value, entropy, *gradients = results(divergence_and_entropy, as_if, given)
    assert_same_bits([value, *gradients], results(rlhf_ext.linear_divergence, as_if, given))
    logits = F.linear(given["hidden"], given["weight"], given["bias"])
    log_p = (logits * given["scale"] / given["temperature"]).log_softmax(-1)
    torch.testing.assert_close(entropy, -(log_p.exp() * log_p).sum(-1) * given["mask"])
