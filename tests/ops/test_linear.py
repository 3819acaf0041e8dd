"""linear_logprobs, against the same product done whole and the ops that test_vocabulary checks."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import rlhf_ext
from rlhf_ext._bench.memory import peak_memory
from rlhf_ext.ops.output_layer import _call, _plan, _products, _tiles, _ways
from tests.batches import NAN, Batch, assert_within, draw_options, draw_upstream, tolerance
from tests.calls import LINEAR, arguments, assert_same_bits, results, tensors

VOCABULARY, WIDTH = 37, 4


def shrink(monkeypatch, rows, columns=VOCABULARY):
    """Makes a chunk `rows` positions, and a full chunk's float32 tile about `columns` ids.

    By default half as many positions are then kept, and at least 8.
    """
    monkeypatch.setattr(_plan, "CHUNK_ROWS", rows)
    monkeypatch.setattr(_plan, "SHARDED_ROWS", 16)
    monkeypatch.setattr(_call, "LEAST_KEPT", rows * VOCABULARY * 2)
    for kind in ("cpu", "cuda"):
        monkeypatch.setitem(_plan.HELD_BYTES, kind, rows * VOCABULARY * 2)
        if columns < VOCABULARY:
            monkeypatch.setattr(_plan, "MULTIPLE", 8)
            monkeypatch.setitem(_plan.TILE_BYTES, kind, min(rows, 27) * columns * 4)


def products_of(function, given, kept, trained, monkeypatch):
    """The rows of all matrix products. Of 30 positions 10 are unmasked, and 5 have a gradient."""
    shrink(monkeypatch, 8, 16)
    monkeypatch.setattr(_plan, "DROP_ABOVE", 0)
    positions = torch.arange(30, device=given["hidden"].device).view(3, 10)
    given |= {"mask": positions % 3 == 0, "allow_sync": True, "keep_bytes": kept * VOCABULARY * 4}
    leaves = [given[key].requires_grad_() for key in ("hidden", "weight", "bias")[:trained]]
    return rows_multiplied(lambda: function(**given), leaves, positions % 2.0)


def rows_multiplied(forward, leaves, upstream=None):
    """The rows of all matrix products with the weight, in forward and backward."""
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **rest: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        torch.autograd.grad(forward(), leaves, upstream)
    return counter.get_total_flops() / (2 * VOCABULARY * WIDTH)


@pytest.fixture
def rows_per_chunk(monkeypatch):
    return lambda *sizes: shrink(monkeypatch, *sizes)


@pytest.fixture(params=["dropped", "zeroed"])
def _masked_positions(request, monkeypatch):
    if request.param == "dropped":
        monkeypatch.setattr(_plan, "DROP_ABOVE", 0)


def exact_sums(*shape):
    """Small multiples of 1/2, whose products and sums even bfloat16 holds exactly."""
    return torch.randint(-4, 5, shape) / 2


def with_mean_0(rows, width):
    """Exact sums in an odd number of rows, which centring leaves as they are."""
    half = exact_sums(rows // 2, width)
    return torch.cat([half, torch.zeros(1, width), -half[torch.randperm(len(half))]])


# All kept for backward; some, in one chunk; some, in several chunks and a ragged last one.
@pytest.mark.parametrize("rows", [100, 40, 4])
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.usefixtures("_masked_positions")
def test_against_the_unfused_product(ops, rows_per_chunk, rows, seed):
    batch = Batch((3, 9), seed)
    rows_per_chunk(rows, batch.choose(VOCABULARY, 8, 16))
    hidden = torch.where(batch.keep.unsqueeze(-1), exact_sums(3, 9, WIDTH), NAN)
    hidden = batch.real(hidden)
    if batch.choose(True, False):
        hidden = torch.cat([hidden, hidden], 1)[:, :9]
    inputs = [hidden, batch.real(with_mean_0(VOCABULARY, WIDTH))]
    inputs += [batch.real(exact_sums(VOCABULARY))] * batch.choose(1, 0)
    tokens, options = draw_options(batch, VOCABULARY)
    own = {"float32_logits": batch.choose(False, True), "allow_sync": batch.choose(False, True)}
    own["keep_bytes"] = batch.choose(None, None, 0)
    # The results made, those that get a gradient, and the inputs that want one.
    made, used = batch.choose((2, 2), (2, 1), (1, 1), (1, 1))
    trained = batch.choose(3, 1)
    upstream = draw_upstream(batch, tokens)[:used]

    def outcome(function, given):
        leaves = [x.requires_grad_() for x in given[:trained]]
        found = function(*given)
        factors = [g.to(y.dtype) for g, y in zip(upstream, found, strict=False)]
        return [found[0], found[made - 1], *torch.autograd.grad(found[:used], leaves, factors)]

    def fused(hidden, weight, bias=None):
        op = ops.linear_logprobs_and_entropy if made == 2 else ops.linear_logprobs
        return tensors(op(hidden, weight, tokens, batch.mask, bias=bias, **options, **own))

    def unfused(hidden, weight, bias=None):
        logits = F.linear(torch.where(batch.keep.unsqueeze(-1), hidden, 0), weight, bias)
        return rlhf_ext.reference.token_logprobs_and_entropy(logits, tokens, batch.keep, **options)

    found = outcome(fused, inputs)
    expected = outcome(unfused, [x.detach().double() for x in inputs])
    wide = any(x.dtype == torch.float64 for x in inputs)
    error = tolerance(torch.promote_types(hidden.dtype, torch.float32))
    for result, wanted in zip(found[:2], expected, strict=False):
        assert result.dtype == (torch.float64 if wide else torch.float32)
        keep = batch.keep if result.dim() == 2 else batch.keep.unsqueeze(-1)
        assert_within(result, wanted.detach(), error * (wanted.detach().abs() + 0.1) * keep)
    for gradient, wanted, x in zip(found[2:], expected[2:], inputs[:trained], strict=True):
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
    # The default would follow the weight's dtype, and the tiles' widths with it.
    given = arguments(name, vocabulary=VOCABULARY) | {"keep_bytes": rows * VOCABULARY}
    narrow = {key: given[key].bfloat16() for key in ("hidden", "weight", "bias")}
    narrow["weight"] = (given["weight"] - given["weight"].mean(0).bfloat16()).bfloat16()
    expected = results(getattr(ops, name), name, {**given, **narrow})
    with torch.autocast(ops.device.type, torch.bfloat16):
        found = results(getattr(ops, name), name, given)
    assert_same_bits(found[:2], expected[:2])
    assert {gradient.dtype for gradient in found[2:]} == {torch.float32}
    assert_same_bits([gradient.bfloat16() for gradient in found[2:]], expected[2:])


@pytest.mark.parametrize("rows", [100, 20, 4])
@pytest.mark.parametrize("with_bias", [False, True])
def test_splitting_an_odd_vocabulary_changes_nothing(
    kernels, rows_per_chunk, monkeypatch, rows, with_bias
):
    def widening(out, a, b, add):  # As cuBLAS's product is; the CPU's rounds each tile's part.
        _products.multiply(out, a.to(out.dtype), b.to(out.dtype), add)

    if kernels.name == "emulated":
        monkeypatch.setattr(_tiles, "multiply", widening)
        monkeypatch.setattr(_ways, "multiply", widening)
    rows_per_chunk(rows)
    given = arguments("linear_logprobs", dtype=torch.bfloat16, vocabulary=VOCABULARY)
    given |= {key: exact_sums(*given[key].shape).bfloat16() for key in ("hidden", "weight", "bias")}

    def run():
        def function(bias, **rest):
            return kernels.linear_logprobs_and_entropy(**rest, bias=bias if with_bias else None)

        name = "linear_logprobs" if with_bias else "token_logprobs"  # Three gradients, or one.
        return results(function, name, given)

    expected = run()
    monkeypatch.setattr(_plan, "ALIGN_FROM", 0)
    torch.testing.assert_close(run(), expected)
    if not kernels.raises:
        given["tokens"][0, 0], given["mask"][0, 0] = VOCABULARY, True
        assert run()[0].isnan().nonzero().tolist() == [[0, 0]]


def test_the_weights_gradient_adds_up_in_float32(kernels, monkeypatch):
    """600 chunks each add 1/2; a bfloat16 total would stop growing at 128."""
    monkeypatch.setattr(_plan, "CHUNK_ROWS", 1)
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    bias = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
    hidden, tokens = torch.ones(600, 1, dtype=torch.bfloat16), torch.zeros(600, dtype=torch.long)
    kernels.linear_logprobs(hidden, weight, tokens, bias=bias, keep_bytes=0).sum().backward()
    assert weight.grad.flatten().tolist() == bias.grad.tolist() == [300, -300]


@pytest.mark.parametrize(
    ("kept", "trained", "products"),
    [
        (0, 3, 10 + 3 * 5),
        (4, 3, 10 + 2 * 5 + 3),
        (30, 3, 10 + 2 * 5),
        (4, 1, 2 * 10),
        (30, 1, 10 + 5),
    ],
)
def test_idle_and_kept_positions_are_left_out_of_the_products(
    kernels, monkeypatch, kept, trained, products
):
    given = arguments("linear_logprobs", (3, 10), device=kernels.device, vocabulary=VOCABULARY)
    assert products_of(rlhf_ext.linear_logprobs, given, kept, trained, monkeypatch) == products


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize(
    ("keep_bytes", "rows"), [(None, 128), (0, 0), (50 * 20_000 + 9, 50), (2**70, 300)]
)
def test_no_more_logits_are_kept_than_keep_bytes_allows(name, keep_bytes, rows):
    given = arguments(name, (300,), vocabulary=5000) | {"mask": None, "keep_bytes": keep_bytes}
    given |= {"hidden": torch.randn(300, 64), "weight": torch.randn(5000, 64, requires_grad=True)}
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.shape), lambda x: x):
        getattr(rlhf_ext, name)(**given)
    # Of the rest, only the biases are that long a vector.
    assert sum(size[0] for size in sizes if len(size) == 1 and size[0] > 5000) == rows * 5000


@pytest.mark.parametrize("rows", [100, 4])
@pytest.mark.parametrize("trained", [1, 3])
@pytest.mark.parametrize("supported", [False, True])
@pytest.mark.usefixtures("_masked_positions")
def test_a_position_with_no_gradient_may_hold_anything(
    kernels, rows_per_chunk, rows, trained, supported
):
    rows_per_chunk(rows)
    given = arguments("linear_logprobs", vocabulary=VOCABULARY) | {"mask": None}
    given["support"] = torch.randint(VOCABULARY, (3, 9, 3)) if supported else None
    upstream = torch.randn(3, 9) * (torch.rand(3, 9) < 0.5)

    def gradients(hidden):
        own = given | {"hidden": hidden}
        leaves = [own[key].requires_grad_() for key in ("hidden", "weight", "bias")[:trained]]
        return torch.autograd.grad(kernels.linear_logprobs(**own), leaves, upstream)

    spoiled = given["hidden"].masked_fill((upstream == 0).unsqueeze(-1), NAN)
    assert_same_bits(gradients(spoiled), gradients(given["hidden"]))


@pytest.mark.parametrize("width", [1, 7, 600, 4100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_support_reads_only_the_rows_that_it_names(kernels, width, dtype):
    given = arguments("linear_logprobs", (5,), dtype, vocabulary=VOCABULARY)
    given |= {"hidden": (torch.randn(5, width) / width**0.5).to(dtype), "float32_logits": True}
    given |= {"weight": torch.randn(VOCABULARY, width).to(dtype), "tokens": torch.arange(5) + 3}
    given["support"] = torch.tensor([[20, -1, 4, 20]]).expand(5, 4)
    expected = results(rlhf_ext.reference.linear_logprobs, "linear_logprobs", given)
    for key in ("weight", "bias"):
        given[key][:3] = given[key][8:20] = given[key][21:] = NAN
    found = results(kernels.linear_logprobs, "linear_logprobs", given)
    for x, y in zip(found, expected, strict=True):
        assert_within(x, y, max(tolerance(x.dtype), 2 * torch.finfo(x.dtype).eps) * y.abs().max())


@pytest.mark.parametrize("rows", [100, 4])
@pytest.mark.parametrize("supported", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_float32_logits_are_never_rounded(ops, rows_per_chunk, rows, supported, autocast):
    """Near -100, where GPT-2's lie, bfloat16 has a step of 0.5."""
    rows_per_chunk(rows, 16)
    given = arguments("linear_logprobs", dtype=torch.bfloat16, vocabulary=VOCABULARY)
    given["bias"] -= 100
    given["weight"] = with_mean_0(VOCABULARY, WIDTH).bfloat16()
    given["support"] = torch.randint(VOCABULARY, (3, 9, 3)) if supported else None
    wide = given | {key: given[key].float() for key in ("hidden", "weight", "bias")}
    expected = rlhf_ext.reference.linear_logprobs(**wide)
    given = wide if autocast else given
    with torch.autocast(ops.device.type, torch.bfloat16, enabled=autocast):
        assert_within(ops.linear_logprobs(**given, float32_logits=True), expected, 5e-5)
        rounds = (ops.linear_logprobs(**given) - expected).abs().max() > 0.05
        assert rounds == (not (supported and autocast))  # Named float32 rows are never cast.


@pytest.mark.parametrize("rows", [100, 4])
@pytest.mark.parametrize("name", ["linear_logprobs", "linear_logprobs_and_entropy"])
@pytest.mark.parametrize("supported", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_float32_weight_is_centred_before_its_cast(
    ops, rows_per_chunk, rows, name, supported, autocast
):
    """bfloat16 holds this weight only once the 1,001 is taken off."""
    rows_per_chunk(rows, 16)
    given = arguments(name, vocabulary=VOCABULARY)
    given |= {key: exact_sums(*given[key].shape) for key in ("hidden", "bias")}
    given["weight"] = with_mean_0(VOCABULARY, WIDTH)
    given["support"] = torch.randint(VOCABULARY, (3, 9, 3)) if supported else None
    expected = results(getattr(rlhf_ext.reference, name), name, given)
    given["weight"] = given["weight"] + 1001
    given["hidden"] = given["hidden"] if autocast else given["hidden"].bfloat16()
    casting = torch.autocast(ops.device.type, torch.bfloat16, enabled=autocast)
    found = results(casting(getattr(ops, name)), name, given)
    for x, y in zip(found[:-3], expected, strict=False):
        assert_within(x, y, 1e-5)
    for x, y in zip(found[-3:], expected[-3:], strict=True):
        assert_within(x, y, 4 * torch.finfo(torch.bfloat16).eps * y.abs().max())


def test_under_a_cap_the_weight_is_not_centred(ops):
    hidden, weight = exact_sums(9, WIDTH), with_mean_0(VOCABULARY, WIDTH) + 1
    expected = rlhf_ext.reference.linear_logprobs(hidden, weight, torch.arange(9), softcap=2.0)
    found = ops.linear_logprobs(hidden.bfloat16(), weight, torch.arange(9), softcap=2.0)
    assert_within(found, expected, 1e-5)


@pytest.mark.parametrize("bad", [-2, VOCABULARY])
@pytest.mark.parametrize("name", ["linear_logprobs", "linear_logprobs_and_entropy"])
@pytest.mark.parametrize("key", ["tokens", "support"])
def test_a_bad_id_is_noticed_in_any_tile(ops, rows_per_chunk, name, key, bad):
    rows_per_chunk(4, 8)
    given = arguments(name, (5,), vocabulary=VOCABULARY) | {"mask": None}
    given[key] = torch.randint(VOCABULARY, (5, 2))
    given[key][3, 1] = bad
    if ops.raises:
        with pytest.raises(ValueError, match=rf"{key} must be in \[0, 37\) or -1 .* got {bad}$"):
            getattr(ops, name)(**given)
    else:
        for result in tensors(getattr(ops, name)(**given)):
            assert result.view(5, -1).isnan().all(1).tolist() == [False] * 3 + [True, False]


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


@pytest.mark.filterwarnings("error")
def test_one_position_with_no_axis(ops):
    hidden, weight, token = torch.randn(WIDTH), torch.randn(VOCABULARY, WIDTH), torch.tensor(1)
    hidden.requires_grad_()
    both = ops.linear_logprobs(hidden, weight, token), (weight @ hidden).log_softmax(0)[1]
    torch.testing.assert_close(*((x, *torch.autograd.grad(x, hidden)) for x in both))


def test_a_loss_scale_saves_a_frozen_weights_small_float16_gradients(kernels, rows_per_chunk):
    rows_per_chunk(4)
    weight = (torch.arange(VOCABULARY) == 0)[:, None].half()
    hidden = torch.full((9, 1), 18.0).half().requires_grad_()  # The other ids have p = 1.5e-8.
    (1024 * kernels.linear_logprobs(hidden, weight - 1, torch.zeros(9).long())).sum().backward()
    expected = 1024 * (VOCABULARY - 1) * (-hidden.detach().float()).exp()
    torch.testing.assert_close(hidden.grad.float(), expected, rtol=5e-3, atol=0)


def test_a_support_casts_only_the_rows_that_it_names(kernels):
    hidden, weight, bias = exact_sums(3, WIDTH), exact_sums(999, WIDTH), exact_sums(999)
    tokens, support = torch.tensor([5, 0, 998]), torch.tensor([[5, 7], [-1, 3], [0, -1]])
    hidden, weight, cast = hidden.requires_grad_(), weight.bfloat16(), []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            # The same op moves the test's inputs to a GPU.
            if op is torch.ops.aten._to_copy.default and result.dtype != args[0].dtype:
                cast.append(result.numel())
            return result

    def outcome(weight):
        found = kernels.linear_logprobs(hidden, weight, tokens, bias=bias, support=support)
        return found, *torch.autograd.grad(found.sum(), hidden)

    with Casts():
        found = outcome(weight)
    assert max(cast) == 9 * WIDTH
    torch.testing.assert_close(found, outcome(weight.float()), rtol=0, atol=0)
