"""The rules that hold for every op."""

import pytest
import torch
from torch import tensor

import rlhf_ext
from tests.batches import LAYOUTS, NAN, REALS, REDUCTIONS, assert_is, relaid
from tests.calls import (
    LINEAR,
    LOSSES,
    OPS,
    PACKABLE,
    VOCABULARY,
    arguments,
    assert_same_bits,
    every_loss,
    every_op,
    results,
    tensors,
    trained,
)


@every_op
@pytest.mark.parametrize("shape", [(0,), (0, 5), (4, 0), (2, 0, 3), (0, 5000)], ids=str)
def test_empty_batches_and_rows(ops, name, shape):
    given = arguments(name, shape)
    found = results(getattr(ops, name), name, given)
    assert found[0 if name == "importance_weights" else -1].shape == tensors(given)[0].shape
    assert all((result == 0).all() for result in found)


@pytest.mark.parametrize("name", PACKABLE)
@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]], ids=str)
def test_empty_packed_batches(ops, name, offsets):
    given = arguments(name, (0,), cu_seqlens=tensor(offsets))
    found = results(getattr(ops, name), name, given)
    last = found[0 if name == "importance_weights" else -1]
    assert last.shape == (len(offsets) - 1 if name == "kl_rewards" else 0,)
    assert all((result == 0).all() for result in found)


@pytest.mark.parametrize("name", PACKABLE)
def test_packed_rows_may_have_a_batch_axis_of_one(ops, name):
    given = arguments(name, (9,), cu_seqlens=tensor([0, 4, 4, 9]))
    lifted = {k: v[None] if getattr(v, "shape", None) == (9,) else v for k, v in given.items()}
    expected = results(getattr(ops, name), name, given)
    expected = [x[None] if x.shape == (9,) else x for x in expected]
    assert_same_bits(results(getattr(ops, name), name, lifted), expected)


@every_op
@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_result_dtypes_and_untouched_inputs(ops, name, dtype):
    given = arguments(name, dtype=dtype)
    before = [t.clone() for t in tensors(given)]
    found = results(getattr(ops, name), name, given)
    assert_same_bits(tensors(given), before)
    for _ in range(trained(name)):
        assert found.pop().dtype == dtype
    assert {t.dtype for t in found} == {torch.float64 if dtype == torch.float64 else torch.float32}


@every_op
def test_any_one_input_in_float64_widens_the_result(ops, name):
    given = arguments(name)
    for key, value in given.items():
        if isinstance(value, torch.Tensor) and key not in ("tokens", "groups"):
            found = tensors(getattr(ops, name)(**{**given, key: value.double()}))
            assert found[0].dtype == (torch.float64 if value.is_floating_point() else torch.float32)


def test_0_d_scalars_have_no_say_in_the_dtype(ops):
    x, wide = torch.ones(3), tensor(2.0, dtype=torch.float64)
    found = [
        ops.masked_reduce(x, normalizer=wide),
        *ops.kl_rewards(wide, x, x, beta=wide),
        *ops.gae(x, x, truncated=wide, bootstrap_values=wide, lam=wide / 2),
    ]
    assert {t.dtype for t in found} == {torch.float32}


@every_op
@pytest.mark.parametrize(
    "layout", [*LAYOUTS[1:], "expanded rows", "expanded tokens", "inner slice"]
)
@pytest.mark.mostly_slow
def test_views_give_what_their_copies_give(ops, name, layout):
    def view(x):
        if layout.startswith("expanded"):
            return x.narrow(-1 if "tokens" in layout else 0, 0, 1).expand(x.shape)
        if layout == "inner slice" and x.dim() == 1:
            return x
        if layout == "inner slice":
            return torch.cat([x, x], 1)[:, : x.shape[1]]
        return relaid(x, layout)

    given = arguments(name, (2, 3, 21))
    views = {k: view(v) if isinstance(v, torch.Tensor) else v for k, v in given.items()}
    copies = {k: v.contiguous() if isinstance(v, torch.Tensor) else v for k, v in views.items()}
    function = getattr(ops, name)
    found, expected = results(function, name, views), results(function, name, copies)
    # A matrix product may take another route for another layout.
    (torch.testing.assert_close if name in LINEAR else assert_same_bits)(found, expected)


@every_op
def test_gradients_flow_only_where_documented(ops, name):
    given = arguments(name)
    reals = [t.requires_grad_() for t in tensors(given) if t.is_floating_point()]
    found = tensors(getattr(ops, name)(**given))
    differentiable = len(found) if name in VOCABULARY else trained(name)
    assert [t.requires_grad for t in found] == [i < differentiable for i in range(len(found))]
    if differentiable:
        found[0].sum().backward()
        assert [t.grad is not None for t in reals] == [i < trained(name) for i in range(len(reals))]


@every_loss
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_loss_and_its_stats_may_be_updated_in_place(ops, name, reduction):
    given = {**arguments(name), "reduction": reduction}
    expected = results(getattr(ops, name), name, given)[-1]
    x = tensors(given)[0].requires_grad_()
    loss, *stats = tensors(getattr(ops, name)(**given))
    for stat in stats:
        stat.zero_()
    loss *= 2
    loss += 1
    loss.sum().backward()
    assert_same_bits(x.grad, 2 * expected)


@every_op
def test_autocast_and_inference_mode_change_nothing(ops, name):
    given = arguments(name)
    function = getattr(ops, name)
    expected = results(function, name, given)
    with torch.autocast(ops.device.type, torch.bfloat16, enabled=name not in LINEAR):
        assert_same_bits(results(function, name, given), expected)
    with torch.inference_mode():
        found = tensors(function(**given))
    assert_same_bits(found, expected[: len(found)])


@pytest.mark.parametrize("name", [*LOSSES, *VOCABULARY])
def test_a_rollout_made_in_inference_mode_can_be_trained_on(ops, name):
    given = arguments(name, device=ops.device)
    expected = results(getattr(ops, name), name, given)
    with torch.inference_mode():
        frozen = {
            k: v.clone()
            for k, v in list(given.items())[trained(name) :]
            if isinstance(v, torch.Tensor)
        }
    assert_same_bits(results(getattr(ops, name), name, {**given, **frozen}), expected)


@pytest.mark.parametrize("name", [name for name in OPS if name not in LINEAR])
@pytest.mark.parametrize("shape", [(700, 70), (2, 25_000)], ids=str)
@pytest.mark.mostly_slow
def test_the_same_bits_at_any_thread_count(kernels, name, shape):
    """In the emulation, each repeat also has another order of blocks and warps."""
    if name in VOCABULARY:
        given = arguments(name, (1, shape[0]), vocabulary=shape[1])
    else:
        given = arguments(name, shape, torch.float64)
    runs = []
    for threads in (1, 2, 5) if kernels.name.startswith("cpu") else (None, None):
        if threads:
            torch.set_num_threads(threads)
        runs.append(results(getattr(kernels, name), name, given))
    for run in runs[1:]:
        assert_same_bits(run, runs[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_number_is_read_and_rounded_as_torch_does(kernels, dtype):
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype)
    read = kernels.masked_reduce(numbers, reduction="none")
    torch.testing.assert_close(read, numbers.float(), rtol=0, atol=0, equal_nan=True)

    ordered = numbers[numbers.isfinite()].double().sort().values
    ties = ((ordered[1:] + ordered[:-1]) / 2).float()
    edges = tensor([65519.9, 65520, 3.4e38, torch.inf, -torch.inf, NAN])
    upstream = torch.cat([ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), edges])
    # CPU kernels flush float32's own subnormals.
    upstream = upstream[~(upstream.abs() < torch.finfo(torch.float32).smallest_normal)]
    x = torch.zeros(len(upstream), dtype=dtype, requires_grad=True)
    kernels.masked_reduce(x, reduction="none").backward(upstream)
    torch.testing.assert_close(x.grad, upstream.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", PACKABLE)
@pytest.mark.parametrize(
    "offsets",
    [
        [1, 4, 9],
        [0, 4, 8],
        [0, 4, 10],
        [0, 7, 3, 9],
        [0, -(2**40), 2**40, 9],
        [0],
        [*[0] * 1100, 10, 9],
    ],
    ids=lambda offsets: str(offsets[-4:]),
)
def test_bad_offsets_raise_on_cpu_and_give_nan_on_cuda(ops, name, offsets):
    given = arguments(name, (9,), cu_seqlens=tensor(offsets))
    if ops.raises:
        with pytest.raises(ValueError, match=r"cu_seqlens must ascend from 0 to .* 9"):
            getattr(ops, name)(**given)
    else:
        assert all(t.isnan().all() for t in results(getattr(ops, name), name, given))


@pytest.mark.parametrize("bad", [1.5, -0.5, NAN])
def test_a_bad_per_row_lam(ops, bad):
    x, lam = torch.ones(2, 2), tensor([0.5, bad])
    if ops.raises:
        with pytest.raises(ValueError, match=r"lam must be in \[0, 1\], got"):
            ops.gae(x, x, lam=lam)
    else:
        assert_is(ops.gae(x, x, lam=lam)[0][:, 0], [1, NAN])


@pytest.mark.parametrize("bad", [-1.0, NAN])
@pytest.mark.parametrize("argument", ["beta", "normalizer"])
def test_a_bad_coefficient_in_a_tensor(ops, argument, bad):
    x = torch.ones(2)

    def run():
        if argument == "beta":
            return ops.kl_rewards(x[0], x, x, beta=tensor(bad))[0]
        return ops.masked_reduce(x, normalizer=tensor(bad))

    if ops.raises:
        with pytest.raises(ValueError, match=f"{argument} must be at least 0"):
            run()
    else:
        assert run().isnan().all()


def test_the_callers_floating_point_mode_is_restored():
    rlhf_ext.discounted_returns(torch.ones(4, 20_000), gamma=0.5)
    assert (torch.full((100_000,), 1e-30) * 1e-10 > 0).all()
