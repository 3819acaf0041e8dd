"""The private ops of a decoding step, against float64: attention, and the linear layer."""

import itertools

import pytest
import torch

from rlhf_ext import _backend
from rlhf_ext import ops as private
from tests.conftest import CPU

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def step(prefixes, tails, heads=(2, 3), widths=(16, 16), dtype=torch.float32, lengths=(70, 5, 0)):
    """The arguments for rows with these prefixes and tails. Nodes that no row has are NaN."""
    (key_heads, group), longest = heads, max(tails)
    size = sum(lengths) + len(tails) * longest + 1
    order, table = torch.randperm(sum(lengths)), torch.full((len(lengths), max(lengths)), -7)
    for row, nodes in zip(table, order.split(lengths), strict=True):
        row[: len(nodes)] = nodes
    table[1, :3] = table[0, :3]  # Two prompts begin alike.
    starts = sum(lengths) + longest * torch.randperm(len(tails))
    extents = torch.tensor([prefixes, [lengths[p] for p in prefixes], starts.tolist(), tails]).T
    pools = [torch.full((key_heads, size, width), torch.nan, dtype=dtype) for width in widths]
    for pool, (prefix, length, start, tail) in itertools.product(pools, extents.tolist()):
        nodes = [*table[prefix, :length], *range(start, start + tail)]
        pool[:, nodes] = torch.randn(key_heads, len(nodes), pool.shape[2]).to(dtype)
    queries = (2 * torch.randn(len(tails), key_heads * group, widths[0])).to(dtype)
    return queries, *pools, table.int(), extents.int().contiguous(), longest


def in_float64(
    queries, keys, values, table, extents, _, scale, firsts=None, sinks=None, softcap=None
):
    results = torch.zeros(*queries.shape[:2], values.shape[2], dtype=torch.float64)
    for (row, (prefix, length, start, tail)), head in itertools.product(
        enumerate(extents.tolist()), range(queries.shape[1])
    ):
        nodes = [*table[prefix, :length].tolist(), *range(start, start + tail)]
        nodes = nodes[0 if firsts is None else max(firsts[row], 0) :]
        own = head * len(keys) // queries.shape[1]
        logits = scale * keys[own, nodes].double() @ queries[row, head].double()
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        total = logits.exp().sum() + (0 if sinks is None else sinks[head].double().exp())
        results[row, head] = logits.exp() / total @ values[own, nodes].double()
    return results


def attend(ops, *given, **options):
    """`decode_attention` on the back end that `ops` stands for."""
    _backend.thread.plain = ops.name == "reference"
    try:
        options = {name: ops.send(x) for name, x in options.items()}
        return private.decode_attention(*map(ops.send, given), **options).cpu()
    finally:
        _backend.thread.plain = False


def assert_attends(ops, given, **options):
    options["scale"] = given[0].shape[2] ** -0.5
    found, expected = attend(ops, *given, **options), in_float64(*given, **options)
    assert found.dtype == given[2].dtype
    rounding = max(torch.finfo(found.dtype).eps / 2, 1e-6)
    torch.testing.assert_close(found.double(), expected, rtol=rounding, atol=5e-6)


ROWS = [0, 0, 0, 1, 1, 2, 0, 0, 0, 0], [1, 50, 7, 33, 2, 9, 1, 4, 4, 48]


@pytest.mark.parametrize("dtype", DTYPES)
def test_groups_that_share_a_prefix(ops, dtype):
    assert_attends(ops, step(*ROWS, dtype=dtype))


@pytest.mark.parametrize(
    ("heads", "widths"),
    [
        ((3, 1), (64, 64)),
        ((1, 8), (128, 128)),
        ((1, 35), (5, 3)),
        ((2, 2), (192, 128)),
        ((1, 17), (256, 250)),
    ],
    ids=str,
)
def test_heads_of_every_shape(ops, heads, widths):
    assert_attends(ops, step([0, 0, 0, 1], [3, 34, 1, 2], heads, widths, torch.bfloat16))


@pytest.mark.parametrize("window", [1, 20, 60])
def test_a_window_a_cap_and_sinks(ops, window):
    given = step(*ROWS)
    firsts = (given[4][:, 1] + given[4][:, 3] - window).long()
    assert_attends(ops, given, firsts=firsts)
    assert_attends(ops, given, firsts=firsts, softcap=2.0, sinks=torch.randn(6).bfloat16() + 2)


def test_long_rows_that_are_split_among_blocks(ops):
    assert_attends(ops, step([0, 0], [300, 129], (1, 2), lengths=(700, 3)))


def test_a_nan_stays_in_its_row(ops):
    given = step([0, 0, 0], [2, 2, 2])
    given[1][0, given[4][1, 2]] = torch.nan
    is_nan = attend(ops, *given, scale=1.0).isnan().all(-1)
    assert is_nan.tolist() == [[False] * 6, [True] * 3 + [False] * 3, [False] * 6]


def test_tables_that_point_outside_the_pool_read_nothing_there(kernels):
    queries, keys, values, table, extents, longest = step(*ROWS)
    pools = keys.nan_to_num(), values.nan_to_num()
    for wild in (-(2**31), 2**31 - 1):
        tables = torch.full_like(table, wild), torch.full_like(extents, wild)
        assert attend(kernels, queries, *pools, *tables, longest, scale=1.0).isfinite().all()


@pytest.mark.parametrize("ops", CPU, indirect=True)
def test_a_rows_bits_depend_on_no_other_row_and_no_thread_count(ops):
    queries, keys, values, table, extents, longest = step(*ROWS, lengths=(300, 5, 0))
    torch.set_num_threads(3)
    together = attend(ops, queries, keys, values, table, extents, longest, scale=0.3)
    torch.set_num_threads(1)
    for row in range(len(queries)):
        own = queries[row, None], keys, values, table, extents[row, None], longest
        assert torch.equal(attend(ops, *own, scale=0.3)[0], together[row])


def test_opcheck_of_attention(device):
    *tensors, longest = step(*ROWS)
    given = (*(x.nan_to_num().to(device) for x in tensors), longest, None, None, 0.3, 0.0)
    torch.library.opcheck(torch.ops.rlhf_ext.decode_attention.default, given)


@pytest.mark.parametrize("ops", CPU, indirect=True)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_linear_layer(ops, dtype, is_transposed):
    for rows, depth, columns in [
        (1, 1, 1),
        (3, 37, 29),
        (6, 64, 1601),
        (70, 130, 101),
        (2, 0, 3),
        (0, 4, 3),
    ]:
        inputs, weight = (torch.randn(n, depth).to(dtype) for n in (rows, columns))
        bias = torch.randn(columns).to(dtype) if rows != 6 else None
        stored = weight.T.contiguous() if is_transposed else weight
        expected = torch.nn.functional.linear(inputs.double(), weight.double())
        expected += 0 if bias is None else bias.double()
        torch.set_num_threads(3)
        found = private.few_rows_linear(inputs, stored, bias, is_transposed, in_float32=True)
        torch.testing.assert_close(found.double(), expected, rtol=1e-6, atol=3e-7 * depth)
        assert torch.equal(
            private.few_rows_linear(inputs, stored, bias, is_transposed), found.to(dtype)
        )
        torch.set_num_threads(1)
        last = private.few_rows_linear(inputs[-1:], stored, bias, is_transposed, in_float32=True)
        assert torch.equal(last, found[-1:])


def test_opcheck_of_the_linear_layer():
    given = torch.randn(2, 1, 8).bfloat16(), torch.randn(8, 5).bfloat16(), None, True, True
    torch.library.opcheck(torch.ops.rlhf_ext.few_rows_linear.default, given)


@pytest.mark.parametrize(
    ("op", "given", "words"),
    [
        (
            "few_rows_linear",
            (torch.ones(2, 8), torch.ones(5, 7), None, False, False),
            "weight must have 40",
        ),
        (
            "few_rows_linear",
            (torch.ones(2, 8), torch.ones(5, 8), torch.ones(4), False, False),
            "bias must",
        ),
        (
            "few_rows_linear",
            (torch.ones(2, 8).double(), torch.ones(5, 8), None, False, False),
            "float64",
        ),
        ("decode_attention", (*step([0], [1], widths=(257, 8)), None, None, 1.0, 0.0), "1 to 256"),
        ("decode_attention", (*step([0], [1]), None, torch.ones(5), 1.0, 0.0), "sinks must have 6"),
    ],
)
def test_a_direct_call_stays_in_bounds(op, given, words):
    with pytest.raises(ValueError, match=words):
        getattr(torch.ops.rlhf_ext, op)(*given)
