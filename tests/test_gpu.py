"""What only a real device can show. `make gpu-check` runs these with the op tests."""

import pytest
import torch
import torch.distributed as dist

import rlhf_ext
from rlhf_ext import reference
from tests import paths
from tests.calls import (
    PACKABLE,
    PER_TOKEN,
    VOCABULARY,
    WITH_DIM,
    arguments,
    assert_same_bits,
    every_op,
    results,
    tensors,
)

pytestmark = pytest.mark.gpu

SHAPES = pytest.mark.parametrize("shape", [(3, 9), (2, 9000), (300, 70)], ids=str)


def forms(name, shape):
    if name in VOCABULARY:
        return [arguments(name, (1, shape[0]), device="cuda", vocabulary=shape[1])]
    given = [arguments(name, shape, device="cuda")]
    if name in PACKABLE:
        offsets = torch.arange(shape[0] + 1) * shape[1]
        given.append(arguments(name, (shape[0] * shape[1],), device="cuda", cu_seqlens=offsets))
        scalar = torch.tensor(0.5, device="cuda")
        given[-1] |= {"beta": scalar} if name == "kl_rewards" else {}
        given[-1] |= {"normalizer": scalar} if "reduction" in given[-1] else {}
    return given


def run(name, given):
    return results(getattr(rlhf_ext, name), name, given)


def refill(given, source):
    for old, new in zip(tensors(given), tensors(source), strict=True):
        old.copy_(new)


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_op_is_right(name, dtype):
    """The first thing to run on a new card: one ordinary call, with its gradients."""
    shape = (2, 20) if name in VOCABULARY else (64, 1030)
    paths.check(rlhf_ext, name, arguments(name, shape, dtype, "cuda", vocabulary=50_257))


@pytest.mark.parametrize("name", paths.OPS)
def test_every_path(name):
    """Also what compute-sanitizer watches."""
    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    for given in paths.calls(name, multiprocessors, "cuda"):
        paths.check(rlhf_ext, name, given)


@every_op
@SHAPES
def test_a_captured_graph_replays_on_new_input(name, shape):
    for given, new in zip(forms(name, shape), forms(name, shape), strict=True):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # cuBLAS sets itself up per stream, which cannot be captured.
        with torch.cuda.stream(stream):
            expected = run(name, new)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            found = run(name, given)
        refill(given, new)
        graph.replay()
        assert_same_bits(found, expected)


@every_op
@SHAPES
def test_alone_on_the_card_a_side_stream_is_waited_for(name, shape):
    for given, new in zip(forms(name, shape), forms(name, shape), strict=True):
        expected = run(name, new)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # A launch on any other stream would read the old input.
            refill(given, new)
            found = run(name, given)
        torch.cuda.synchronize()
        assert_same_bits(found, expected)


@every_op
@SHAPES
def test_alone_on_the_card_the_host_never_waits(name, shape):
    for given in forms(name, shape):
        run(name, given)  # Loading a kernel may synchronise, once.
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        slept = torch.cuda.current_stream().record_event()
        run(name, given)
        assert not slept.query()


@every_op
def test_the_tensors_own_device(name):
    """With several GPUs, the last one is not the current one."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    given = arguments(name, device=device)
    found = run(name, given)
    assert {t.device for t in found} == {device}
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(found, results(getattr(reference, name), name, given))


@pytest.mark.parametrize("name", PER_TOKEN)
def test_the_thresholds_of_this_card(name):
    blocks = 2 * torch.cuda.get_device_properties(0).multi_processor_count
    rows = [(blocks, 4099), (blocks + 1, 4099), (4 * blocks + 1, 300), (1, 1_200_000)]
    columns = [(65, 128 * blocks), (65, 128 * blocks + 1), (300_000, 2)]
    has_dim = name in WITH_DIM
    for shape in [*rows, *columns] if has_dim else rows:
        given = arguments(name, shape, torch.float64, "cuda")
        given |= {"dim": int(shape in rows)} if has_dim else {}
        expected = results(getattr(reference, name), name, given)
        torch.testing.assert_close(run(name, given), expected, rtol=1e-9, atol=1e-10)


def test_alone_on_the_card_offsets_past_2_to_the_31():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    rewards = torch.ones(2**21 + 1, 1024, dtype=torch.bfloat16, device="cuda")
    rewards[-1] = 2
    assert rlhf_ext.discounted_returns(rewards)[-2:, 0].tolist() == [1024, 2048]
    assert rlhf_ext.masked_reduce(rewards, reduction="sum").item() == 2**31 + 2048


def test_whitening_through_nccl(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path / 'rendezvous'}", world_size=1, rank=0)
    try:
        x = torch.randn(3, 9000, device="cuda")
        found = rlhf_ext.whiten(x, process_group=dist.group.WORLD)
        torch.testing.assert_close(found, reference.whiten(x))
    finally:
        dist.destroy_process_group()
