"""Whitening and group advantages over two gloo ranks, on every back end that takes CPU tensors."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

import rlhf_ext
from rlhf_ext import _backend
from tests import emulation, oracle
from tests.batches import NAN, assert_is, assert_within


def check(whiten, rank):
    group = dist.group.WORLD
    own = torch.tensor([[1.0, 3], [5.0, 7]][rank])
    expected = [[-1.161895, -0.387298], [0.387298, 1.161895]][rank]
    assert_is(whiten(own, process_group=group), expected)
    assert_is(whiten(own), [-0.707107, 0.707107])

    for nothing in (torch.empty(0, 4), torch.tensor([NAN])):
        x = nothing if rank == 0 else own
        expected = nothing.nan_to_num().tolist() if rank == 0 else [-0.707107, 0.707107]
        assert_is(whiten(x, ~x.isnan(), process_group=group).flatten(), expected)

    # Uneven shares, one long enough to be split, around a mean that dwarfs the spread.
    whole = 1e5 + torch.randn(20_003, generator=torch.Generator().manual_seed(0))
    share = [slice(3), slice(3, None)][rank]
    expected = oracle.whiten(whole.tolist(), correction=0)[share]
    assert_within(whiten(whole[share], correction=0, process_group=group), expected, 1e-5)


def check_groups(group_advantages, rank):
    generator = torch.Generator().manual_seed(0)
    scores, ids = torch.randn(24, generator=generator), torch.randint(7, (24,), generator=generator)
    keep = torch.arange(24) % 5 > 0
    # Groups that span ranks of uneven size, one of them empty; and groups of 3 that do not.
    for groups, cut in [(ids * 2**60 + 1, 5), (ids, 0), (3, 9)]:
        share = [slice(cut), slice(cut, None)][rank]
        for scale in ("group", "batch"):
            expected = group_advantages(scores, groups, keep, scale=scale)[share]
            own = scores[share], groups[share] if torch.is_tensor(groups) else groups, keep[share]
            found = group_advantages(*own, scale=scale, process_group=dist.group.WORLD)
            assert_within(found, expected, 1e-6)


def run_rank(rank, rendezvous):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", rendezvous, timeout, world_size=2, rank=rank)
    check(rlhf_ext.reference.whiten, rank)
    check_groups(rlhf_ext.reference.group_advantages, rank)
    check_groups(rlhf_ext.group_advantages, rank)
    check(torch.compile(rlhf_ext.whiten, fullgraph=True, backend="aot_eager"), rank)
    for name in _backend.cpu.instruction_sets():
        _backend.cpu.use_instruction_set(name)
        check(rlhf_ext.whiten, rank)
    _backend.ops = emulation.ops()
    check(rlhf_ext.whiten, rank)
    dist.destroy_process_group()
    os._exit(0)  # Compiled code keeps gloo's threads, which can abort Python as it shuts down.


@pytest.mark.slow
def test_the_statistics_cover_all_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    emulation.library()  # Built once here, not by both ranks at the same time.
    torch.multiprocessing.spawn(run_rank, (f"file://{tmp_path / 'rendezvous'}",), nprocs=2)
