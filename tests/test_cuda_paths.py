"""Each kind of shape takes the path meant for it, and every path gives the right results.

No test here names a grid, so csrc/cuda/plan.h can be tuned without changing any.
"""

import pytest
import torch

from tests import emulation, paths
from tests.calls import PER_TOKEN, VOCABULARY, arguments

SHARED, WHOLE, SPLIT = "sequences share a block", "a block a sequence", "a sequence is split"
H100 = 132  # Multiprocessors.


def path_taken(sequences):
    """How the first launch divided its sequences among blocks."""
    blocks, parts, _ = emulation.launches()[0]
    return SPLIT if parts > 1 else WHOLE if blocks == sequences else SHARED


# (op, shape, options, path, launches with backward) on a card of 4 multiprocessors. The shapes are
# far from any threshold. Over the vocabulary they are (positions, vocabulary).
PATHS = [
    ("gae", (130, 8), {}, SHARED, 1),
    ("gae", (3, 700), {}, WHOLE, 1),
    ("gae", (2, 40_000), {}, SPLIT, 2),
    ("gae", (2, 40_000), {"lam": 1.0}, SPLIT, 2),
    ("gae", (3, 700), {"lam": 1.0}, WHOLE, 1),
    ("gae", [1, 70, 2, 3, 64, 0, 9], {}, SHARED, 2),  # The second launch checks the offsets.
    ("rollout_gae", (3, 700), {"dim": 1}, WHOLE, 1),
    ("rollout_gae", (2, 40_000), {"dim": 1}, SPLIT, 2),
    ("rollout_gae", (8, 5), {"dim": 0}, SHARED, 1),
    ("rollout_gae", (2000, 5), {"dim": 0}, SPLIT, 2),
    ("rollout_gae", (70, 4000), {"dim": 0}, SHARED, 1),
    *(
        (name, *rest)
        for name in ("vtrace", "reverse_scan")
        for launches in [1 + (name == "reverse_scan")]
        for rest in [
            ((3, 700), {"dim": 1}, WHOLE, launches),
            ((2, 40_000), {"dim": 1}, SPLIT, 2 * launches),
            ((8, 5), {"dim": 0}, SHARED, launches),
            ((2000, 5), {"dim": 0}, SPLIT, 2 * launches),
        ]
    ),
    ("gspo_loss", (2, 200), {}, WHOLE, 3),  # The rows' ratios come first.
    ("gspo_loss", (2, 40_000), {}, SPLIT, 5),
    ("whiten", (130, 8), {"dim": 1}, SHARED, 1),
    ("whiten", (3, 700), {"dim": 1}, WHOLE, 1),
    ("whiten", (2, 40_000), {"dim": 1}, SPLIT, 2),
    ("whiten", (8, 5), {"dim": 0}, SHARED, 1),
    ("whiten", (2000, 5), {"dim": 0}, SPLIT, 2),
    ("kl_rewards", (130, 8), {}, SHARED, 1),
    ("kl_rewards", (3, 700), {}, WHOLE, 1),
    ("kl_rewards", (2, 40_000), {}, SPLIT, 2),
    ("ppo_loss", (2, 200), {}, SHARED, 2),  # One block finishes the loss itself.
    ("ppo_loss", (12, 1000), {}, WHOLE, 3),
    ("ppo_loss", (2, 40_000), {}, SPLIT, 3),
    ("ppo_loss", (9000, 3), {}, SHARED, 3),
    ("ppo_loss", (9000, 3), {"reduction": "token_mean"}, SPLIT, 3),  # Joined into one row.
    ("value_loss", (2, 200), {"reduction": "none"}, SHARED, 2),
    ("token_logprobs", (9, 30), {}, SHARED, 2),
    ("token_logprobs", (3, 700), {}, WHOLE, 2),
    ("token_logprobs", (2, 40_000), {}, SPLIT, 3),
    ("exact_kl", (2, 40_000), {"reduction": "none"}, SPLIT, 3),
    ("token_divergence", (3, 700), {}, WHOLE, 3),
    ("token_divergence", (2, 40_000), {}, SPLIT, 5),
    ("token_divergence", (2, 40_000), {"kind": "forward_kl"}, SPLIT, 3),
    ("masked_reduce", (130, 8), {"reduction": "row_mean"}, SHARED, 2),
    ("masked_reduce", (12, 1000), {"reduction": "row_sum"}, WHOLE, 3),
    ("masked_reduce", (2, 40_000), {"reduction": "row_mean"}, SPLIT, 3),
    ("group_advantages", (40,), {}, SHARED, 1),
]


@pytest.mark.parametrize(
    ("name", "case", "options", "path", "count"),
    PATHS,
    ids=[f"{case[0]}-{i}" for i, case in enumerate(PATHS)],
)
def test_launches(emulated, name, case, options, path, count):
    if isinstance(case, list):
        given = arguments(name, (sum(case),), cu_seqlens=torch.tensor([0, *case]).cumsum(0))
    elif name in VOCABULARY:
        given = arguments(name, case[:1], vocabulary=case[1])
    else:
        given = arguments(name, case)
    paths.check(emulated, name, given | options)
    sequences = len(case) if isinstance(case, list) else case[options.get("dim") == 0]
    assert (path_taken(sequences), len(emulation.launches())) == (path, count)


@pytest.mark.parametrize("name", paths.OPS)
@pytest.mark.mostly_slow
def test_both_sides_of_every_threshold(emulated, name):
    taken = set()
    for given in paths.calls(name, emulation.MULTIPROCESSORS):
        emulation.configure()
        paths.check(emulated, name, given)
        taken.add(path_taken(sequences=3))
    assert taken == {SHARED, WHOLE, SPLIT}


@pytest.mark.parametrize("name", PER_TOKEN)
@pytest.mark.mostly_slow
def test_as_many_parts_as_a_block_has_threads(emulated, name):
    """On a large card, a scan's parts reach that cap and a sum's pass it."""
    emulation.configure(multiprocessors=2 * H100)
    given = arguments(name, (1, 270_000), torch.float64)
    paths.check(emulated, name, given | ({"dim": 1} if "dim" in given else {}))
    _, parts, threads = emulation.launches()[0]
    sums_first = name == "whiten" or ("reduction" in given and name != "gspo_loss")
    assert parts > threads if sums_first else parts == threads


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *(("token_logprobs", (positions, 151_936)) for positions in (1, 4, 100, 600)),
        *(("gae", shape) for shape in [(4096, 128), (32_768, 8), (16, 65_536), (8192, 1024)]),
        ("masked_reduce", (8192, 1024)),
    ],
    ids=str,
)
def test_a_large_card_gets_a_block_for_each_multiprocessor(emulated, name, shape):
    emulation.configure(multiprocessors=H100, skip_kernels=True)
    x = torch.zeros(shape[1]).expand(shape)
    getattr(emulated, name)(x, torch.zeros(len(x), dtype=torch.long) if name in VOCABULARY else x)
    blocks, parts, _ = emulation.launches()[0]
    assert blocks * parts >= H100
