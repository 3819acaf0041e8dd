"""`sample_tokens` draws what a float64 oracle draws from the same random numbers."""

import math

import numpy
import pytest
import torch

import rlhf_ext

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 7},
    {"top_p": 0.9},
    {"top_p": 0.05},
    {"min_p": 0.03},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.2},
]
# How far rounding may move a share of the total.
SLACK = 1e-5


def kept_by(row, temperature, top_k=None, top_p=None, min_p=None):
    """The probabilities of one row, and which of them the filters keep, by the definitions."""
    weights = numpy.exp((row - row.max()) / temperature)
    kept = weights > 0
    if top_k:
        kept &= row >= numpy.sort(row)[::-1][min(top_k, len(row)) - 1]
    if top_p:
        order = numpy.argsort(-row)
        shares = numpy.cumsum((weights * kept)[order]) / weights[kept].sum()
        assert abs(shares - top_p).min() > SLACK / 10, "this input is too close to the edge"
        kept &= row >= row[order[numpy.argmax(shares >= top_p)]]
    if min_p:
        kept &= weights >= min_p
    return weights / weights.sum(), kept


def assert_as_the_oracle(ops, logits, uniforms, temperature=1.0, **filters):
    drawn = ops.sample_tokens(logits, uniforms, temperature=temperature, **filters)
    wide = torch.promote_types(logits.dtype, torch.float32)
    assert [(x.dtype, x.shape) for x in drawn] == [
        (d, uniforms.shape) for d in (torch.long, wide, wide)
    ]
    rows = logits.double().reshape(-1, logits.shape[-1]).numpy()
    columns = (x.flatten().tolist() for x in (uniforms, *drawn))
    for row, uniform, token, logprob, sampler_logprob in zip(rows, *columns, strict=True):
        probabilities, kept = kept_by(row, temperature, **filters)
        filtered = probabilities * kept / probabilities[kept].sum()
        assert kept[token]
        assert filtered[:token].sum() - SLACK <= uniform < filtered[: token + 1].sum() + SLACK
        assert logprob == pytest.approx(math.log(probabilities[token]), rel=1e-6, abs=2e-6)
        assert sampler_logprob == pytest.approx(math.log(filtered[token]), rel=1e-6, abs=2e-6)
    return drawn


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_filter_and_dtype(ops, dtype, filters):
    for size, spread, offset in [(1, 1, 0), (9, 1, 0), (515, 3, -100), (9001, 4, 2)]:
        logits = (spread * torch.randn(2, size) + offset).to(dtype)
        assert_as_the_oracle(ops, logits, torch.rand(2, dtype=torch.float64), 0.8, **filters)


def test_a_real_vocabulary_read_in_place(ops):
    logits = (3 * torch.randn(2, 2, 50257)).bfloat16()[:, :-1]
    for filters in ({}, {"top_p": 0.9}, {"top_k": 50}):
        assert_as_the_oracle(ops, logits, torch.rand(2, 1), **filters)


@pytest.mark.parametrize(
    "filters", [{"top_k": 2}, {"top_p": 0.5}, {"min_p": math.exp(-1) * 0.99}], ids=str
)
def test_all_ids_that_tie_at_the_edge_are_kept(ops, filters):
    logits = torch.tensor([-0.0, -5.0, 1.0, 0.0, -5.0, 0.0]).expand(8, -1)
    tokens = assert_as_the_oracle(ops, logits, torch.arange(8) / 8, **filters)[0]
    assert set(tokens.tolist()) == {0, 2, 3, 5}


@pytest.mark.parametrize("filters", [{}, {"top_k": 500}, {"top_p": 0.999}], ids=str)
def test_an_id_of_probability_0_is_never_drawn(ops, filters):
    logits = torch.full((2, 3000), -math.inf)
    logits[:, [700, 701, 2100]] = torch.tensor([0.3, -0.2, 0.1])
    ends = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    assert assert_as_the_oracle(ops, logits, ends, **filters)[0].tolist() == [700, 2100]


def test_a_rare_token_is_drawn_by_its_own_random_numbers(ops):
    logits = torch.tensor([[0.0, -25.0, 0.0]]).expand(3, -1)
    uniforms = 0.5 + math.exp(-25) * torch.tensor([-0.5, 0, 0.5], dtype=torch.float64)
    assert ops.sample_tokens(logits, uniforms)[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("temperature", [1e-30, 1e30])
def test_the_temperatures_limits(ops, temperature):
    assert_as_the_oracle(ops, torch.randn(3, 700), torch.rand(3), temperature)


@pytest.mark.parametrize("filters", FILTERS[::2], ids=str)
@pytest.mark.parametrize("bad", [math.nan, math.inf, "no finite logit"])
def test_a_bad_row_gives_a_valid_id_and_nan(ops, bad, filters):
    logits, uniforms = torch.randn(2, 700), torch.rand(2)
    expected = ops.sample_tokens(logits, uniforms, **filters)
    if isinstance(bad, str):
        logits[0] = -math.inf
    else:
        logits[0, 333] = bad
    found = ops.sample_tokens(logits, uniforms, **filters)
    assert found[0][0] == 0
    assert found[1][0].isnan() & found[2][0].isnan()
    assert [x[1] for x in found] == [x[1] for x in expected]


@pytest.mark.parametrize("uniform", [1.0, -0.1, math.nan])
def test_a_uniform_out_of_range(ops, uniform):
    given = torch.randn(1, 5), torch.tensor([uniform])
    if ops.raises:
        with pytest.raises(ValueError, match=r"uniforms must be in \[0, 1\)"):
            ops.sample_tokens(*given)
    else:
        assert ops.sample_tokens(*given)[1].isnan().all()


def test_no_positions(ops):
    assert [x.shape for x in ops.sample_tokens(torch.empty(3, 0, 5), torch.empty(3, 0))] == [
        (3, 0)
    ] * 3


def test_the_same_bits_at_any_thread_count():
    given, found = (torch.randn(9, 20_000), torch.rand(9)), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        found.append(rlhf_ext.sample_tokens(*given, top_p=0.9))
    torch.testing.assert_close(found[1:], found[:-1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"logits": torch.ones(2, 5).long()}, TypeError, "logits must have float32"),
        ({"logits": torch.ones(2, 0)}, ValueError, "logits must have at least one id"),
        ({"uniforms": torch.zeros(3)}, ValueError, "uniforms must have one entry per position"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"top_k": 0}, ValueError, "top_k must be above 0, or None"),
        ({"top_k": 2.5}, TypeError, "top_k must be an int"),
        ({"top_p": 0}, ValueError, "top_p must be above 0, or None"),
        ({"top_p": 1.5}, ValueError, r"top_p must be in \[0, 1\]"),
        ({"min_p": -0.1}, ValueError, r"min_p must be in \[0, 1\]"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        rlhf_ext.sample_tokens(**{"logits": torch.ones(2, 5), "uniforms": torch.zeros(2)} | change)


@pytest.mark.parametrize("module", [rlhf_ext, rlhf_ext.reference])
def test_it_compiles_whole_and_has_no_gradient(device, module):
    logits, uniforms = (
        torch.randn(3, 40, device=device, requires_grad=True),
        torch.rand(3, device=device),
    )
    compiled = torch.compile(
        module.sample_tokens, backend="aot_eager", fullgraph=True, dynamic=True
    )
    found = compiled(logits, uniforms, top_k=5, top_p=0.9)
    torch.testing.assert_close(found, module.sample_tokens(logits, uniforms, top_k=5, top_p=0.9))
    assert not any(x.requires_grad for x in found)


def test_opcheck(device):
    given = torch.randn(3, 2, 40, device=device), torch.rand(3, 2, device=device)
    torch.library.opcheck(torch.ops.rlhf_ext.sample_tokens.default, (*given, 2.0, 5, 0.9, math.inf))
