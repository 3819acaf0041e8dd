import pytest
import torch
from torch import tensor

from tests import oracle
from tests.batches import NAN, SHAPES, Batch, assert_is, assert_within, case_id, tolerance

HALF = {"gamma": 0.5, "lam": 0.5}

TIME_MAJOR = [
    (1, 2),
    (7, 3),  # CUDA: less than one stretch of loads. CPU: no whole vector.
    (8, 16),
    (9, 17),  # CPU: a second cache line of columns.
    (64, 5),  # CUDA: the longest column that is not split.
    (65, 5),
    (3, 513),  # CPU: a second strip.
    (1100, 40),  # CPU: threads divide the columns.
    (65, 1024),  # CUDA: the most columns that are split.
    (65, 1025),
]
BUFFERS = [
    *((shape, -1) for shape in SHAPES),
    *((shape, 0) for shape in TIME_MAJOR),
    ((300,), 0),
    ((70, 1), 0),
    ((20, 3, 1), 0),
    ((3, 70, 2), 1),
    ((2, 3, 9, 1), -2),
]


def buffer_id(value):
    return case_id(value) if isinstance(value, tuple) else f"dim{value}"


@pytest.fixture(params=["time-last", "time-major"])
def one_env(request, ops):
    """Runs lists through either layout, as both of two environments."""
    dim = 1 if request.param == "time-last" else 0

    def run(*lists, **options):
        tensors = [tensor([x, x]).float() for x in lists]
        tensors = [x.movedim(-1, dim) if x.dim() == 2 else x for x in tensors]
        advantages, _ = ops.rollout_gae(*tensors, dim=dim, **options)
        return advantages.select(1 - dim, 1)

    return run


def test_truncation_inside_a_buffer(one_env):
    advantages = one_env([1, 1, 1], [2, 2, 10], [2, 4, NAN], [0, 0, 1], [0, 1, 0], **HALF)
    assert_is(advantages, [0.25, 1, -9])


def test_terminated_wins_over_truncated(one_env):
    assert_is(one_env([1], [2], [6], [1], [1], **HALF), [-1])
    assert_is(one_env([1], [2], [6], [0], [1], **HALF), [2])


def test_the_buffer_ends_mid_episode(one_env):
    assert_is(one_env([1, 1], [0, 0], 4, [0, 0], **HALF), [1.75, 3])


def test_defaults(one_env):
    assert_is(one_env([0, 1], [0, 0], 0, [0, 0]), [0.99 * 0.95, 1])


@pytest.mark.parametrize("length", [8, 300, 4200])
@pytest.mark.parametrize("ending", ["terminated", "truncated", "short form"])
def test_a_nan_stays_in_its_episode(one_env, length, ending):
    zeros, start = [0] * length, length // 2 - 1
    done = [t == start - 1 for t in range(length)]
    values = [NAN if t in (start, length - 2) else 0 for t in range(length)]
    rest = {
        "terminated": (zeros, done),
        "truncated": (zeros, zeros, done),
        "short form": (0, done),
    }[ending]
    advantages = one_env(zeros, values, *rest)
    assert advantages.isnan().tolist() == [start <= t < length - 1 for t in range(length)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("shape", "dim"), BUFFERS, ids=buffer_id)
@pytest.mark.mostly_slow
def test_against_the_loop(ops, shape, dim, seed):
    batch = Batch(shape, seed)
    # With no discount and few ends, a lost carry shows.
    gamma, lam, rate = [(0.99, 0.95, 0.05), (1.0, 1.0, 0.001), (0.9, 0.5, 0.3)][seed]
    rewards, values = batch.real(torch.randn(shape)), batch.real(torch.randn(shape))
    terminated, truncated = torch.rand(shape) < rate, torch.rand(shape) < rate
    if batch.choose(True, False):
        given = next_values = batch.real(torch.where(terminated, NAN, torch.randn(shape)))
        flags = batch.flags(terminated), batch.flags(truncated)
    else:
        given = batch.real(torch.randn(shape).select(dim, 0))
        next_values = torch.cat([values.double(), given.double().unsqueeze(dim)], dim)
        next_values = next_values.narrow(dim, 1, shape[dim])
        truncated[:] = False
        flags = (batch.flags(terminated),)

    advantages, returns = ops.rollout_gae(
        rewards, values, given, *flags, dim=dim, gamma=gamma, lam=lam
    )

    def sequences(x):
        assert x.shape == shape
        return x.movedim(dim, -1).reshape(-1, shape[dim])

    inputs = [sequences(x).tolist() for x in (rewards, values, next_values, terminated, truncated)]
    expected = tensor(
        [oracle.rollout_gae(*row, gamma, lam) for row in zip(*inputs, strict=True)],
        dtype=torch.float64,
    )
    scale = torch.maximum(expected.abs(), sequences(rewards).abs()).amax(-1, keepdim=True)
    bound = tolerance(batch.dtype) * scale
    targets = expected + sequences(values)
    assert advantages.dtype == returns.dtype == batch.dtype
    assert_within(sequences(advantages), expected, bound)
    assert_within(sequences(returns), targets, bound + torch.finfo(batch.dtype).eps * targets.abs())
