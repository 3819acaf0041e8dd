"""linear_logprobs, against the same product done whole and the ops that test_vocabulary checks."""

import pytest
import torch
import torch.nn.functional as F

import rlhf_ext
from rlhf_ext._bench.memory import peak_memory
from rlhf_ext.ops import _chunks
from tests.batches import NAN, Batch, assert_within, tolerance
from tests.calls import arguments, assert_same_bits, results

VOCABULARY, WIDTH = 37, 4


@pytest.fixture
def rows_per_chunk(monkeypatch):
    return lambda rows: monkeypatch.setattr(_chunks, "CHUNK_BYTES", rows * VOCABULARY * 4)


@pytest.fixture(params=["dropped", "zeroed"])
def _masked_positions(request, monkeypatch):
    if request.param == "dropped":
        monkeypatch.setattr(_chunks, "DROP_ABOVE", 0)


def exact_sums(*shape):
    """Small multiples of 1/2, whose products and sums even bfloat16 holds exactly."""
    return torch.randint(-4, 5, shape) / 2


# Kept for backward; recomputed in one chunk; several chunks and a ragged last one.
@pytest.mark.parametrize("rows", [100, 40, 4])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("_masked_positions")
def test_against_the_unfused_product(ops, rows_per_chunk, rows, seed):
    rows_per_chunk(rows)
    batch = Batch((3, 9), seed)
    hidden = torch.where(batch.keep.unsqueeze(-1), exact_sums(3, 9, WIDTH), NAN)
    hidden = batch.real(hidden)
    if batch.choose(True, False):
        hidden = torch.cat([hidden, hidden], 1)[:, :9]
    inputs = [hidden, batch.real(exact_sums(VOCABULARY, WIDTH))]
    inputs += [batch.real(exact_sums(VOCABULARY))] * batch.choose(1, 0)
    tokens = torch.randint(VOCABULARY, batch.shape).masked_fill(~batch.keep, -100)
    upstream = [batch.tokens().double() for _ in range(2)]

    def outcome(function, leaves):
        found = function(*(x.requires_grad_() for x in leaves))
        factors = [g.to(y.dtype) for g, y in zip(upstream, found, strict=True)]
        return [*found, *torch.autograd.grad(found, leaves, factors)]

    def fused(hidden, weight, bias=None):
        return ops.linear_logprobs_and_entropy(
            hidden, weight, tokens, batch.mask, bias=bias, temperature=0.7
        )

    def unfused(hidden, weight, bias=None):
        logits = F.linear(torch.where(batch.keep.unsqueeze(-1), hidden, 0), weight, bias)
        return rlhf_ext.reference.token_logprobs_and_entropy(
            logits, tokens, batch.keep, temperature=0.7
        )

    found = outcome(fused, inputs)
    expected = outcome(unfused, [x.detach().double() for x in inputs])
    wide = any(x.dtype == torch.float64 for x in inputs)
    error = tolerance(torch.promote_types(hidden.dtype, torch.float32))
    for result, wanted in zip(found[:2], expected, strict=False):
        assert result.dtype == (torch.float64 if wide else torch.float32)
        assert_within(result, wanted.detach(), error * (wanted.detach().abs() + 0.1) * batch.keep)
    for gradient, wanted, x in zip(found[2:], expected[2:], inputs, strict=True):
        assert gradient.dtype == x.dtype
        rounding = 2 * max(torch.finfo(t.dtype).eps for t in (x, hidden))
        assert_within(gradient, wanted, (error + rounding) * wanted.abs().max())
    assert (found[2][~batch.keep] == 0).all()


@pytest.mark.parametrize("wanted", ["hidden", "weight", "bias"])
def test_each_gradient_alone_and_twice(ops, wanted):
    given = arguments("linear_logprobs")
    expected = results(ops.linear_logprobs, "linear_logprobs", given)
    leaf = given[wanted].requires_grad_()
    total = ops.linear_logprobs(**given).sum()
    for _ in range(2):
        (gradient,) = torch.autograd.grad(total, leaf, retain_graph=True)
        assert_same_bits(gradient, expected[-1 - list(given).index(wanted)])


@pytest.mark.parametrize("rows", [100, 4])
def test_autocast_chooses_the_products_dtype(ops, rows_per_chunk, rows):
    rows_per_chunk(rows)
    name = "linear_logprobs_and_entropy"
    given = arguments(name, vocabulary=VOCABULARY)
    narrow = {key: given[key].bfloat16() for key in ("hidden", "weight", "bias")}
    expected = results(getattr(ops, name), name, {**given, **narrow})
    with torch.autocast(ops.device.type, torch.bfloat16):
        found = results(getattr(ops, name), name, given)
    assert_same_bits(found[:2], expected[:2])
    assert {gradient.dtype for gradient in found[2:]} == {torch.float32}
    assert_same_bits([gradient.bfloat16() for gradient in found[2:]], expected[2:])


@pytest.mark.parametrize("rows", [100, 20, 4])
@pytest.mark.parametrize("with_bias", [False, True])
def test_padding_an_odd_vocabulary_changes_nothing(
    kernels, rows_per_chunk, monkeypatch, rows, with_bias
):
    rows_per_chunk(rows)
    given = arguments("linear_logprobs", dtype=torch.bfloat16, vocabulary=VOCABULARY)
    given |= {key: exact_sums(*given[key].shape).bfloat16() for key in ("hidden", "weight", "bias")}

    def run():
        def function(bias, **rest):
            return kernels.linear_logprobs_and_entropy(**rest, bias=bias if with_bias else None)

        name = "linear_logprobs" if with_bias else "token_logprobs"  # Three gradients, or one.
        return results(function, name, given)

    expected = run()
    monkeypatch.setattr(_chunks, "ALIGN_FROM", 0)
    torch.testing.assert_close(run(), expected)
    if not kernels.raises:
        given["tokens"][0, 0], given["mask"][0, 0] = VOCABULARY, True  # Not a token of the padding.
        assert run()[0].isnan().nonzero().tolist() == [[0, 0]]


def test_the_weights_gradient_adds_up_in_float32(kernels, monkeypatch):
    """600 chunks each add 1/2; a bfloat16 total would stop growing at 128."""
    monkeypatch.setattr(_chunks, "CHUNK_BYTES", 1)
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    bias = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
    hidden, tokens = torch.ones(600, 1, dtype=torch.bfloat16), torch.zeros(600, dtype=torch.long)
    kernels.linear_logprobs(hidden, weight, tokens, bias=bias).sum().backward()
    assert weight.grad.flatten().tolist() == bias.grad.tolist() == [300, -300]


@pytest.mark.parametrize(("rows", "products"), [(4, [4, 4, 2] * 2), (12, [10] * 2), (20, [10])])
def test_on_cpu_only_unmasked_logits_are_made_and_no_more_than_a_chunk(
    rows_per_chunk, monkeypatch, rows, products
):
    rows_per_chunk(rows)
    monkeypatch.setattr(_chunks, "DROP_ABOVE", 0)
    made, logits, linear = [], _chunks._Chunks.logits, F.linear
    monkeypatch.setattr(F, "linear", lambda x, *rest: made.append(len(x)) or linear(x, *rest))
    monkeypatch.setattr(
        _chunks._Chunks,
        "logits",
        lambda self, hidden: made.append(len(hidden)) or logits(self, hidden),
    )
    given = arguments("linear_logprobs", (3, 10), vocabulary=VOCABULARY)
    given["mask"] = torch.arange(30).view(3, 10) % 3 == 0
    results(rlhf_ext.linear_logprobs, "linear_logprobs", given)
    assert made == products


@pytest.mark.parametrize("rows", [100, 4])
@pytest.mark.parametrize("frozen", ["hidden", "weight"])
@pytest.mark.usefixtures("_masked_positions")
def test_the_other_inputs_may_come_from_inference_mode(rows_per_chunk, rows, frozen):
    rows_per_chunk(rows)
    given = arguments("linear_logprobs", vocabulary=VOCABULARY)
    trained = "weight" if frozen == "hidden" else "hidden"
    leaf = given.pop(trained).requires_grad_()
    with torch.inference_mode():
        inferred = {key: x.clone() if torch.is_tensor(x) else x for key, x in given.items()}
    found, expected = (
        torch.autograd.grad(rlhf_ext.linear_logprobs(**rest, **{trained: leaf}).sum(), leaf)
        for rest in (inferred, given)
    )
    assert_same_bits(found, expected)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
@pytest.mark.usefixtures("_masked_positions")
def test_masks_that_torch_itself_can_do_little_with(dtype):
    name, given = "linear_logprobs", arguments("linear_logprobs")
    unsigned = {**given, "mask": given["mask"].to(dtype)}
    found, expected = (results(rlhf_ext.linear_logprobs, name, x) for x in (unsigned, given))
    assert_same_bits(found, expected)


def test_a_tied_embedding_s_two_gradients_add_up_in_place():
    weight, tokens = torch.randn(50_000, 256, requires_grad=True), torch.arange(4)

    def gradient(module, **options):
        total = module.linear_logprobs(F.embedding(tokens, weight) / 256, weight, tokens).sum()
        return torch.autograd.grad(total, weight, **options)[0]

    torch.testing.assert_close(gradient(rlhf_ext), gradient(rlhf_ext.reference))
    with peak_memory(weight.device) as peak:
        gradient(rlhf_ext)
    assert peak.bytes < 2.5 * weight.nbytes
    found, expected = (
        torch.autograd.grad(gradient(module, create_graph=True).square().sum(), weight)
        for module in (rlhf_ext, rlhf_ext.reference)
    )
    torch.testing.assert_close(found, expected)
