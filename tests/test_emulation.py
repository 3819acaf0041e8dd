"""The emulation notices the faults it claims to, and the kernels have none of them."""

import re
import sys

import pytest
import torch

from tests import emulation
from tests.emulation import run_planted


@pytest.fixture
def data(emulated):
    return torch.arange(64, dtype=torch.float64)


def test_a_sound_kernel_runs(data):
    assert run_planted("sound", data) is None
    assert data.tolist() == list(range(63, -1, -1))


@pytest.mark.parametrize(
    ("name", "launch", "complaint"),
    [
        ("sound", {"threads": 1025}, "invalid block size"),
        ("sound", {"threads": 0}, "invalid block size"),
        ("sound", {"grid": (0, 1)}, "invalid grid size"),
        ("sound", {"grid": (1, 65536)}, "invalid grid size"),
        ("sound", {"grid": (-(2**31), 1)}, "invalid grid size"),
        ("sound", {"shared_bytes": 48 * 1024 + 1}, "too much shared memory"),
        ("sound", {"on_current_stream": False}, "wrong stream"),
        ("misaligned", {}, "misaligned address, at .*planted.cu"),
        ("shared_overrun", {}, "past the end of shared memory"),
        ("missed_barrier", {}, "a barrier that some of its threads never reach, at .*planted.cu"),
        ("split_barrier", {}, "a barrier that some of its threads never reach"),
        ("missed_shuffle", {}, "a shuffle that some of its threads never reach"),
    ],
)
def test_what_a_device_would_refuse(data, name, launch, complaint):
    assert re.search(complaint, run_planted(name, data, **launch))
    assert run_planted("sound", data) is None


def test_shared_memory_is_poisoned(data):
    run_planted("sound", data)
    assert run_planted("uninitialised", data) is None
    assert data.isnan().all()


def test_outputs_are_poisoned(emulated):
    emulation.configure(skip_kernels=True)
    assert emulated.discounted_returns(torch.ones(4)).isnan().all()


def test_a_missing_barrier_shows_even_without_a_sanitizer(data):
    run_planted("race", data)
    assert data.isnan().any()


def test_the_order_of_blocks_varies(data):
    winners = set()
    for _ in range(30):
        run_planted("last_block_wins", data, grid=(3, 1))
        winners.add(data[0].item())
    assert winners == {0, 1, 2}


def planted_under(sanitizer, name):
    script = (
        "import torch; from tests.emulation import run_planted; "
        "data = torch.zeros(64, dtype=torch.float64); "
        "assert run_planted('sound', data) is None; print('sound passed', flush=True); "
        f"run_planted('{name}', data)"
    )
    return emulation.sanitized(sanitizer, [sys.executable, "-c", script])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizer", "name", "report"),
    [
        ("thread", "race", "ThreadSanitizer: data race"),
        ("address", "overrun", "AddressSanitizer: heap-buffer-overflow"),
    ],
)
def test_a_sanitizer_catches_a_planted_fault(sanitizer, name, report):
    result = planted_under(sanitizer, name)
    assert "sound passed" in result.stdout, result.stderr
    assert result.returncode != 0
    assert report in result.stderr
    assert "planted.cu" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizer", "selection"),
    [
        ("address", ["tests/ops", "tests/test_cuda_paths.py", "-k", "not derivatives"]),
        # ThreadSanitizer is slow with hundreds of threads: one test of each path is enough.
        ("thread", ["tests/test_cuda_paths.py", "-k", "launches"]),
    ],
    ids=["address", "thread"],
)
def test_the_kernels_under_a_sanitizer(sanitizer, selection):
    command = [sys.executable, "-m", "pytest", "-qxs", "-pno:cacheprovider", *selection]
    result = emulation.sanitized(sanitizer, command)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:6000]
    assert " passed" in result.stdout
