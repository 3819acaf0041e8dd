"""token_logprobs, token_logprobs_and_entropy and exact_kl."""

import ctypes
import math
import mmap

import pytest
import torch
from torch import tensor

import rlhf_ext
from tests import oracle
from tests.batches import (
    NAN,
    REALS,
    REDUCTIONS,
    Batch,
    assert_is,
    assert_within,
    case_id,
    draw_options,
    draw_upstream,
    tolerance,
)
from tests.calls import FROM_HIDDEN, FROM_LOGITS, arguments, tensors, trained

INF = math.inf

# (..., vocabulary) and why.
SHAPES = [
    (1, 1, 1),
    (2, 70, 3),  # CUDA: two lanes a row, and every column loose.
    (2, 4, 16),  # CUDA: the shortest rows with a chunk, in float32 and then in 16 bits.
    (2, 4, 17),
    (2, 4, 31),
    (2, 4, 33),
    (2, 3, 128),  # CUDA: the longest row within a warp.
    (2, 3, 129),
    (1, 3, 512),  # CPU: exactly one tile.
    (3, 3, 513),  # Rows start at every offset from a 16-byte boundary.
    (1, 2, 4096),  # CUDA: the longest row that is not split.
    (2, 3, 4099),  # CUDA: the most rows that are split.
    (3, 3, 8301),  # CUDA: a second batch of chunks, partly filled.
    (1, 2, 16383),  # CPU: the longest row that is one task.
    (1, 2, 16385),
]


def draw_logits(batch, vocabulary, around=None):
    """Peaked, some at -inf, and NaN at masked positions; also as the slice `[:, :-1]`."""
    shape = (*batch.shape, vocabulary)
    if around is None:
        x = torch.randn(shape, dtype=torch.float64) * 4 + batch.choose(-100, 0, 30)
        x[..., 1:][torch.rand(shape)[..., 1:] < batch.choose(0.05, 0)] = -INF
    else:
        x = around.detach().double() + torch.randn(shape) * batch.choose(0.01, 1e-4, 3)
    x = batch.real(torch.where(batch.keep.unsqueeze(-1), x, NAN))
    return torch.cat([x, x[:, :1]], 1)[:, :-1] if batch.choose(around is None, False) else x


def kept_rows(batch, x):
    return x.detach()[batch.keep].tolist()


def spread(batch, rows, like):
    """Per-position lists, back in their places among zeros."""
    whole = torch.zeros(like.shape, dtype=torch.float64)
    whole[batch.keep] = tensor(rows, dtype=torch.float64).view(whole[batch.keep].shape)
    return whole


def assert_gradient(gradient, expected, size, dtype):
    """Relative to each entry's own `size`, down to what its dtype can hold."""
    storage = torch.finfo(gradient.dtype)
    smallest = max(storage.smallest_normal * storage.eps, 100 * torch.finfo(dtype).smallest_normal)
    rounding = storage.eps * expected.abs() + smallest * (size > 0)
    # An exponent of -80 has itself been rounded, by half of 1e-5.
    assert_within(gradient, expected, 2 * tolerance(dtype) * size + rounding)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", SHAPES, ids=case_id)
def test_logprobs_against_the_loop(ops, shape, seed):
    batch = Batch(shape[:-1], seed)
    logits = draw_logits(batch, shape[-1]).requires_grad_()
    temperature = batch.choose(1.0, 0.7, 2.0)
    # As sampled at a high temperature: often the largest, sometimes far down, never at -inf.
    noise = torch.randn(shape) * 4 * torch.randint(3, (*batch.shape, 1)) ** 3
    tokens = (logits.detach().nan_to_num(0, neginf=-INF) + noise).argmax(-1)
    tokens = tokens.masked_fill(~batch.keep, -100).to(batch.choose(torch.int64, torch.int32))

    found = ops.token_logprobs_and_entropy(logits, tokens, batch.mask, temperature=temperature)
    upstream = [batch.tokens().to(found[0].dtype) for _ in found]
    grad_logprob, grad_entropy = (
        torch.autograd.grad(y, logits, g, retain_graph=True)[0]
        for y, g in zip(found, upstream, strict=True)
    )

    rows = zip(kept_rows(batch, logits), kept_rows(batch, tokens), strict=True)
    exact = [oracle.token_logprobs(row, token, temperature) for row, token in rows]
    logprobs, entropy = (spread(batch, [e[i] for e in exact], tokens) for i in (0, 1))
    derivatives = [spread(batch, [e[i] for e in exact], logits) for i in (2, 3)]
    factors = [torch.where(batch.keep, g.double(), 0).unsqueeze(-1) for g in upstream]
    dtype = torch.promote_types(logits.dtype, torch.float32)
    error = tolerance(dtype)
    assert found[0].dtype == found[1].dtype == dtype
    assert (found[0] <= 0).all()
    # The reference, like torch, holds 1 + 1e-20 as 1.
    floor = 1e-15 * batch.keep * (ops.name == "reference")
    assert_within(found[0], logprobs, error * logprobs.abs() + floor)
    assert_within(found[1], entropy, error * (entropy + 0.1) * batch.keep)
    size = (factors[0] * derivatives[0]).abs() + floor.unsqueeze(-1) * 1e6 * (derivatives[0] > 0)
    assert_gradient(grad_logprob, factors[0] * derivatives[0], size, dtype)
    # log p + entropy may cancel, so the size is that of its terms.
    p = (logits.detach().double() / temperature).softmax(-1).nan_to_num(0)
    size = factors[1].abs() * (derivatives[1].abs() + p * (1 + entropy.unsqueeze(-1)) / temperature)
    assert_gradient(grad_entropy, factors[1] * derivatives[1], size, dtype)


@pytest.mark.parametrize("seed", range(1, 13))
@pytest.mark.parametrize("shape", [(2, 9, 3), (2, 4, 33), (3, 2, 513), (1, 1, 16385)], ids=case_id)
def test_every_option_against_the_loop(ops, shape, seed):
    batch = Batch(shape[:-1], seed)
    logits = batch.real(draw_logits(batch, shape[-1]).double() % 16 - 8)
    logits = logits.masked_fill(logits.isnan() & batch.keep.unsqueeze(-1), -INF).requires_grad_()
    tokens, options = draw_options(batch, shape[-1], logits != -INF)
    if shape[-1] > 1000 and tokens.dim() == 3:
        tokens = tokens[..., :3]  # The loop takes a pass for each.
    with_entropy = batch.choose(True, False)
    op = ops.token_logprobs_and_entropy if with_entropy else ops.token_logprobs
    found = tensors(op(logits, tokens, batch.mask, **options))
    upstream = [g.to(found[0].dtype) for g in draw_upstream(batch, tokens)]
    (gradient,) = torch.autograd.grad(found, logits, upstream[: len(found)])

    several = tokens.view(*batch.shape, -1)
    factors = torch.cat(
        [upstream[0].view(several.shape), upstream[1][..., None] * with_entropy], -1
    )
    support = options.pop("support", None)
    columns = [kept_rows(batch, x) for x in (logits, several, factors)]
    columns += [] if support is None else [kept_rows(batch, support)]
    exact = [oracle.output_layer(*row, **options) for row in zip(*columns, strict=True)]
    likes = several, upstream[1], logits, logits
    logprobs, entropy, derivatives, size = (
        spread(batch, [e[i] for e in exact], like) for i, like in enumerate(likes)
    )
    error = tolerance(found[0].dtype)
    assert found[0].shape == tokens.shape
    assert (found[0] <= 0).all()
    floor = 1e-15 * (several >= 0) * (ops.name == "reference")
    assert_within(found[0].view(several.shape), logprobs, error * logprobs.abs() + floor)
    if with_entropy:
        assert_within(found[1], entropy, error * (entropy + 0.1) * batch.keep)
    assert_gradient(gradient, derivatives, size + floor.sum(-1, True) * 1e3, found[0].dtype)


@pytest.mark.parametrize("vocabulary", [5, 700, 20_000])
@pytest.mark.parametrize("softcap", [None, 4.0])
def test_exact_kl_scales_and_caps_both_sides(ops, vocabulary, softcap):
    logits, ref = 3 * torch.randn(2, 3, vocabulary)
    logits[:, 1] = -INF
    wide = logits.double().requires_grad_()
    sides = [1.5 * x for x in (wide, ref.double())]
    if softcap:
        sides = [(softcap * (x / softcap).tanh()).where(x > -INF, -INF) for x in sides]
    expected = rlhf_ext.reference.exact_kl(*sides, temperature=0.7)
    found = ops.exact_kl(logits.requires_grad_(), ref, temperature=0.7, scale=1.5, softcap=softcap)
    (found + expected).backward()
    assert_within(found, expected.detach(), 1e-5 * expected.detach())
    assert_within(logits.grad, wide.grad, 1e-5 * wide.grad.abs().max())


def test_a_support_counts_each_id_once_and_adds_the_tokens(ops):
    logits, support = tensor([1.0, 2, 3, 4, 10]).log(), tensor([2, -1, 0, 2])
    assert_is(ops.token_logprobs(logits, tensor(2), support=support).exp(), 3 / 4)
    assert_is(
        ops.token_logprobs(logits, tensor([3, -1, 0]), support=support).exp(), [0.5, 1, 0.125]
    )
    entropy = ops.token_logprobs_and_entropy(logits, tensor(2), support=support)[1]
    assert_is(entropy, 1.333074)


def test_a_soft_cap_comes_after_the_scale_and_before_the_temperature(ops):
    options = {"scale": 0.5, "softcap": 2.0, "temperature": 4.0}
    logprobs = ops.token_logprobs(tensor([0, 4, INF, -INF]), tensor([0, 1, 2, 3]), **options)
    weights = tensor([0, math.tanh(1) / 2, 1 / 2, -INF]).exp()
    assert_is(logprobs.exp(), (weights / weights.sum()).tolist())


@pytest.mark.parametrize("token", range(3))
@pytest.mark.parametrize("vocabulary", [3, 300, 20_000])
def test_a_small_entropy_is_the_same_whichever_the_token(ops, token, vocabulary):
    logits = torch.full((vocabulary,), -INF)
    ids = torch.randperm(vocabulary)[:3]
    logits[ids] = tensor([0.0, -17, -50])
    assert_within(ops.token_logprobs_and_entropy(logits, ids[token])[1], 7.4518876e-7, 5e-12)


@pytest.mark.parametrize("value", [0, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("vocabulary", [3, 300, 20_000])
def test_logits_that_tie_for_the_largest_all_count(ops, value, vocabulary):
    found = ops.token_logprobs_and_entropy(torch.full((vocabulary,), value * 1.0), tensor(1))
    assert_within(torch.stack(found), [-math.log(vocabulary), math.log(vocabulary)], 1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", SHAPES, ids=case_id)
def test_exact_kl_against_the_loop(ops, shape, seed):
    batch = Batch(shape[:-1], seed)
    logits = draw_logits(batch, shape[-1]).requires_grad_()
    check_kl(ops, batch, logits, draw_logits(batch, shape[-1], around=logits))


def check_kl(ops, batch, logits, ref):
    temperature, reduction = batch.choose(1.0, 0.7), batch.choose(*REDUCTIONS)
    kl = ops.exact_kl(logits, ref, batch.mask, temperature=temperature, reduction=reduction)
    (gradient,) = torch.autograd.grad(kl.sum(), logits)

    rows = zip(kept_rows(batch, logits), kept_rows(batch, ref), strict=True)
    exact = [oracle.exact_kl(*pair, temperature) for pair in rows]
    weights = batch.per_row(oracle.row_weights([len(row) for row in batch.rows], reduction))
    terms, sizes = (spread(batch, [e[i] for e in exact], weights) * weights for i in (0, 1))
    derivatives, p = (
        spread(batch, [e[i] for e in exact], logits) * weights[..., None] for i in (2, 3)
    )
    assert kl.dtype == (
        torch.float64 if torch.float64 in (logits.dtype, ref.dtype) else torch.float32
    )
    # The loop itself subtracts log-probabilities, each rounded in float64.
    bound = tolerance(kl.dtype) * sizes + 1e-14 * weights
    assert (kl >= 0).all()
    assert_within(kl, *((terms, bound) if reduction == "none" else (terms.sum(), bound.sum())))
    # The mean log-ratio is subtracted, and that of the logits is part of it.
    apart = (logits.detach().double() - ref.double()).nan_to_num(0, 0, 0).abs().clamp(max=30)
    size = derivatives.abs() + p * (
        apart.amax(-1, keepdim=True) / temperature + 1e-14 / tolerance(kl.dtype)
    )
    assert_gradient(gradient, derivatives, size, kl.dtype)


@pytest.mark.parametrize("ref_dtype", REALS, ids=str)
@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_exact_kl_at_every_skew_between_two_dtypes(ops, dtype, ref_dtype):
    """Rows of 73 in a buffer of rows of 74 pass through every offset from their gradient's."""
    batch = Batch((1, 9), 0)
    batch.keep[:], batch.mask, batch.rows = True, None, [list(range(9))]
    logits = (3 * torch.randn(1, 9, 74)).to(dtype)[..., :73].requires_grad_()
    check_kl(ops, batch, logits, (logits.detach() + torch.randn(1, 9, 73)).to(ref_dtype))


@pytest.mark.parametrize("ruled_out", [-INF, torch.finfo(torch.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("in_the_reference_too", [False, True])
@pytest.mark.parametrize("vocabulary", [700, 20_000])
def test_a_policy_that_rules_out_most_tokens(ops, ruled_out, in_the_reference_too, vocabulary):
    """Whole tiles, threads and parts then see nothing but the stand-in for -inf."""
    ref = torch.randn(1, 1, vocabulary)
    allowed = [vocabulary // 2, vocabulary // 2 + 300, vocabulary - 50]
    ref[..., allowed] += math.log(vocabulary) + 2
    logits = torch.full_like(ref, ruled_out)
    logits[..., allowed] = ref[..., allowed] + 0.1 * torch.randn(3)
    if in_the_reference_too:
        ref = torch.where(logits == ruled_out, logits, ref)
    expected = oracle.exact_kl(logits[0, 0].tolist(), ref[0, 0].tolist(), 1)
    assert_within(ops.exact_kl(logits, ref), expected[0], 1e-5 * expected[1])
    expected = oracle.token_logprobs(logits[0, 0].tolist(), allowed[0], 0.5)[:2]
    found = ops.token_logprobs_and_entropy(logits[0, 0], tensor(allowed[0]), temperature=0.5)
    assert_within(torch.stack(found), expected, 1e-6)


def test_minus_infinity(ops):
    logits = tensor([0, math.log(3), -INF], requires_grad=True)
    logprob, entropy = ops.token_logprobs_and_entropy(logits, tensor(1))
    assert_is(logprob, -0.287682)
    assert_is(entropy, 0.562335)
    (logprob + entropy).backward()
    assert_is(logits.grad, [-0.25 + 0.205990, 0.25 - 0.205990, 0])


def test_a_token_at_minus_infinity(ops):
    logits = tensor([0, math.log(3), -INF], requires_grad=True)
    logprob = ops.token_logprobs(logits, tensor(2))
    logprob.backward()
    assert_is(logprob, -INF)
    assert_is(logits.grad, [-0.25, -0.75, 0])


def test_temperature(ops):
    assert_is(ops.token_logprobs(tensor([0, math.log(2)]), tensor(1), temperature=0.5), -0.223144)


def test_bfloat16_logits_give_float32_logprobs(ops):
    logprob = ops.token_logprobs(torch.zeros(50_257, dtype=torch.bfloat16), tensor(7))
    assert logprob.dtype == torch.float32
    assert_is(logprob, -10.824905)


def test_the_gradient_of_kl(ops):
    logits = tensor([0.8, 0.2]).log().requires_grad_()
    kl = ops.exact_kl(logits, tensor([0.5, 0.5]).log())
    kl.backward()
    assert_is(kl, 0.192745)
    assert_is(logits.grad, [0.221807, -0.221807])


def test_the_kl_to_itself_is_zero_and_to_the_impossible_infinite(ops):
    logits = 5 * torch.randn(3, 5000)
    assert ops.exact_kl(logits, logits, temperature=0.7) == 0
    assert ops.exact_kl(tensor([0.0, 0]), tensor([0, -INF])) == INF


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("tokens", [1500, [1500, -1]], ids=str)
def test_a_near_certain_token_keeps_its_small_logprob_and_gradient(ops, softcap, tokens):
    top = 28 if softcap is None else softcap * math.atanh(28 / softcap)
    logits = torch.zeros(3000).index_fill(0, tensor(1500), top).requires_grad_()
    logprob = ops.token_logprobs(logits, tensor(tokens), softcap=softcap).sum()
    logprob.backward()
    rest = 2999 * math.exp(-28)
    derivative = 1 if softcap is None else 1 - (28 / softcap) ** 2
    assert_within(
        torch.stack([-logprob, logits.grad[1500] / derivative]), [rest, rest], 1e-5 * rest
    )


@pytest.mark.parametrize("vocabulary", [3, 300, 20_000])
@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_bad_logit_shows_at_its_own_position_only(ops, vocabulary, bad):
    good = torch.randn(5, vocabulary)
    logits = good.clone()
    logits[0, 0] = logits[1, vocabulary // 2] = logits[2, -1] = bad
    logits[3] = -INF
    found = [
        *ops.token_logprobs_and_entropy(logits, torch.zeros(5, dtype=torch.long)),
        ops.exact_kl(logits, good, reduction="none"),
        ops.exact_kl(good, logits, reduction="none"),
    ]
    assert [x.isnan().tolist() for x in found] == [[True] * 4 + [False]] * 4


@pytest.mark.parametrize("name", [*FROM_LOGITS, *FROM_HIDDEN])
@pytest.mark.parametrize("bad", [-100, -1, 5, 2**40])
def test_a_bad_token_raises_on_cpu_and_gives_nan_on_cuda(ops, name, bad):
    given = {**arguments(name, (3,)), "mask": None}
    given["tokens"][1] = bad
    if ops.raises:
        advice = "; pass mask=tokens != -100" if bad == -100 else ""
        with pytest.raises(ValueError, match=rf"tokens must be in \[0, 5\) .* got {bad}{advice}$"):
            getattr(ops, name)(**given)
    else:
        for result in tensors(getattr(ops, name)(**given)):
            assert result.isnan().tolist() == [False, True, False]


def test_masked_rows_are_not_read_nor_a_slice_copied(kernels):
    """The rows that must not be touched lie in pages that would end the process."""
    if kernels.device.type != "cpu":
        pytest.skip("protects pages of the host")
    vocabulary = 5 * mmap.PAGESIZE // 4
    memory = mmap.mmap(-1, 2 * 3 * vocabulary * 4)
    whole = torch.frombuffer(memory, dtype=torch.float32).view(2, 3, vocabulary)
    for row in (whole[0, 1], whole[0, 2], whole[1, 2]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(row.data_ptr()), vocabulary * 4, 0) == 0
    logits, mask = whole[:, :-1].requires_grad_(), tensor([[1, 0], [1, 1]])
    logprobs = kernels.token_logprobs(logits, mask, mask)
    (logprobs.sum() + kernels.exact_kl(logits, logits.detach(), mask)).backward()
    assert_within(logprobs, -math.log(vocabulary) * mask, 1e-6)
    assert_within(logits.grad[..., 0], -mask / vocabulary, 1e-9)


@pytest.mark.parametrize("name", [*FROM_LOGITS, *FROM_HIDDEN, "exact_kl"])
@pytest.mark.parametrize("with_options", [False, True])
def test_first_and_second_derivatives(ops, name, with_options):
    given = arguments(name, (2, 2), torch.float64, vocabulary=3)
    if with_options:
        given |= {"scale": 0.5, "softcap": 2.0}
    if with_options and name != "exact_kl":
        given["tokens"], given["support"] = torch.randint(-1, 3, (2, 2, 2, 2))
    given["mask"] = tensor([[1, 0], [1, 1]])
    leaves = {key: (5 * given[key]).requires_grad_() for key in list(given)[: trained(name)]}

    def function(*values):
        return getattr(ops, name)(**{**given, **dict(zip(leaves, values, strict=True))})

    inputs = tuple(leaves.values())
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    plain, graphed = (
        torch.autograd.grad(sum(map(torch.sum, tensors(function(*inputs)))), inputs, create_graph=g)
        for g in (False, True)
    )
    torch.testing.assert_close(graphed, plain, rtol=1e-10, atol=1e-14)
