"""Both sides of every threshold in csrc/cuda/plan.h take the launches meant for them.

tests/ops runs the same sizes against the loop. If a threshold moves, move those too.
"""

import pytest
import torch

from rlhf_ext import reference
from tests import emulation
from tests.calls import PER_TOKEN, VOCABULARY, arguments, results

FINISH = (1, 1, 256)

# (op, shape, options, [(gridDim.x, gridDim.y, blockDim.x), ...]) on a card of 4 multiprocessors.
PATHS = [
    ("gae", (130, 4), {}, [(2, 1, 128)]),  # 128 rows a block.
    ("gae", (130, 8), {}, [(3, 1, 128)]),
    ("gae", (130, 7), {}, [(5, 1, 128)]),
    ("gae", (5, 128), {}, [(2, 1, 128)]),  # A warp a row.
    ("gae", (3, 129), {}, [(3, 1, 64)]),  # A block a row.
    ("gae", (2, 1025), {}, [(2, 1, 256)]),
    ("gae", (1, 4096), {}, [(1, 1, 256)]),
    ("gae", (1, 4097), {}, [(1, 5, 256)] * 2),  # Split time.
    ("gae", (6, 4099), {}, [(6, 2, 256)] * 2),
    ("gae", (7, 4099), {}, [(7, 1, 256)]),
    ("gae", (95, 1024), {}, [(95, 1, 256)]),
    ("gae", (96, 1024), {}, [(96, 1, 128)]),  # Rows enough for smaller groups.
    ("gae", (384, 260), {}, [(96, 1, 128)]),  # Down to a warp.
    ("gae", [1, 700, 2, 3, 64, 0, 9], {}, [(2, 1, 128), FINISH]),
    ("gae", [2, 1] * 600, {}, [(300, 1, 128), (2, 1, 256)]),
    ("rollout_gae", (3, 129), {"dim": 1}, [(3, 1, 64)]),
    ("rollout_gae", (1, 4097), {"dim": 1}, [(1, 5, 256)] * 2),
    ("rollout_gae", (64, 5), {}, [(1, 1, 128)]),  # A thread a column.
    ("rollout_gae", (65, 5), {}, [(1, 11, 128)] * 2),
    ("rollout_gae", (65, 1024), {}, [(8, 2, 128)] * 2),
    ("rollout_gae", (65, 1025), {}, [(9, 1, 128)]),
    ("whiten", (1, 4096), {}, [(1, 1, 256)]),
    ("whiten", (1, 4097), {}, [(1, 5, 256)] * 2),
    ("whiten", (130, 8), {"dim": 1}, [(3, 1, 128)]),
    ("whiten", (2, 4099), {"dim": 1}, [(2, 5, 256)] * 2),
    ("whiten", (64, 5), {"dim": 0}, [(1, 1, 128)]),
    ("whiten", (65, 5), {"dim": 0}, [(1, 11, 128)] * 2),
    ("kl_rewards", (130, 8), {}, [(3, 1, 128)]),
    ("kl_rewards", (512, 260), {}, [(128, 1, 128)]),
    ("kl_rewards", (1, 4096), {}, [(1, 1, 256)]),
    ("kl_rewards", (2, 4099), {}, [(2, 5, 256), (2, 1, 256)]),
    # Forward, its second launch unless one block did it all, and backward.
    ("ppo_loss", (1, 4096), {}, [(1, 1, 256), (1, 4, 256)]),
    ("ppo_loss", (1, 4097), {}, [(1, 5, 256), FINISH, (1, 5, 256)]),
    ("ppo_loss", (4, 257), {}, [(1, 1, 128), (4, 1, 128)]),
    ("ppo_loss", (5, 257), {}, [(5, 1, 128), FINISH, (5, 1, 128)]),
    ("ppo_loss", (15, 1025), {}, [(15, 1, 256), FINISH, (15, 2, 256)]),
    ("ppo_loss", (16, 1025), {}, [(16, 1, 256), FINISH, (16, 1, 256)]),
    ("ppo_loss", (4200, 3), {}, [(24, 1, 128), FINISH, (66, 1, 128)]),  # Blocks stride.
    ("ppo_loss", (4200, 3), {"reduction": "token_mean"}, [(1, 12, 256), FINISH, (1, 13, 256)]),
    ("ppo_loss", (512, 260), {}, [(24, 1, 128), FINISH, (128, 1, 128)]),
    ("masked_kl", (2, 4099), {}, [(2, 5, 256), FINISH, (2, 5, 256)]),
    ("value_loss", (3, 129), {"reduction": "none"}, [(1, 1, 128), (1, 1, 128)]),
    # Here the shape is (positions, vocabulary). Forward, its second launch if split, and backward.
    ("token_logprobs", (5, 128), {}, [(2, 1, 128)] * 2),
    ("token_logprobs", (3, 4096), {}, [(3, 1, 256)] * 2),
    ("token_logprobs", (6, 4099), {}, [(6, 2, 256), (2, 1, 128), (6, 2, 256)]),
    ("token_logprobs", (7, 4099), {}, [(7, 1, 256)] * 2),
    ("exact_kl", (2, 4099), {"reduction": "none"}, [(2, 5, 256), (1, 1, 128), (2, 5, 256)]),
]


def assert_matches_reference(ops, name, given):
    found = results(getattr(ops, name), name, given)
    expected = results(getattr(reference, name), name, given)
    rtol, atol = (1e-10, 1e-12) if found[0].dtype == torch.float64 else (1e-5, 1e-9)
    torch.testing.assert_close(found, expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize(
    ("name", "case", "options", "launches"), PATHS, ids=[f"{p[0]}-{i}" for i, p in enumerate(PATHS)]
)
def test_launches(emulated, name, case, options, launches):
    offsets = torch.tensor([0, *case]).cumsum(0) if isinstance(case, list) else None
    shape = case if offsets is None else (sum(case),)
    given = arguments(name, shape, torch.float64, cu_seqlens=offsets)
    if name in VOCABULARY:
        given = arguments(name, shape[:1], vocabulary=shape[1])
    assert_matches_reference(emulated, name, {**given, **options})
    assert emulation.launches() == launches


@pytest.mark.parametrize("name", PER_TOKEN)
def test_more_parts_than_a_block_has_threads(emulated, name):
    """On a card the size of an H100, a scan's parts reach their cap and a sum's pass it."""
    emulation.configure(multiprocessors=132)
    given = arguments(name, (1, 270_000), torch.float64)
    assert_matches_reference(emulated, name, given | ({"dim": 1} if "dim" in given else {}))
    assert emulation.launches()[0][1] == (264 if name == "whiten" or "reduction" in given else 256)


@pytest.mark.parametrize(("positions", "blocks"), [(1, 149), (4, 396), (100, 300), (600, 600)])
def test_few_rows_of_logits_still_fill_a_large_card(emulated, positions, blocks):
    emulation.configure(multiprocessors=132, skip_kernels=True)
    logits = torch.zeros(1, 151_936, dtype=torch.bfloat16).expand(positions, -1)
    emulated.token_logprobs(logits, torch.zeros(positions, dtype=torch.long))
    across, down, _ = emulation.launches()[0]
    assert across * down == blocks


@pytest.mark.parametrize(
    ("name", "shape", "launches"),
    [
        ("gae", (4096, 128), [(1024, 1, 128)]),
        ("gae", (32_768, 8), [(512, 1, 128)]),
        ("gae", (16, 65_536), [(16, 24, 256)] * 2),
        ("gae", (8192, 1024), [(8192, 1, 64)]),
        ("masked_reduce", (8192, 1024), [(1, 528, 256), FINISH]),
    ],
)
def test_large_batches_fill_a_card_of_132_multiprocessors(emulated, name, shape, launches):
    emulation.configure(multiprocessors=132, skip_kernels=True)
    x = torch.zeros(shape)
    getattr(emulated, name)(x, x)
    assert emulation.launches() == launches
