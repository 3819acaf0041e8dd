"""Collects the benchmarks' results, to print at the end and to write as JSON."""

from pathlib import Path

import pytest
import torch

from benchmarks import peers
from benchmarks.recording import DEVICE, machine
from rlhf_ext._bench import results

_MEASURED = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, metavar="FILE", help="write every result as JSON")


@pytest.fixture(scope="session")
def record(pytestconfig):
    measured = pytestconfig.stash[_MEASURED] = []
    described = machine()
    described["versions"] |= peers.versions()

    def add(result):
        measured.append(result)
        if path := pytestconfig.getoption("results"):
            results.write(path, described, measured)

    return add


@pytest.fixture(autouse=True)
def _free_the_card():
    yield
    torch.cuda.empty_cache()


def pytest_terminal_summary(terminalreporter, config):
    on_gpu = DEVICE.type == "cuda"
    if measured := config.stash.get(_MEASURED, []):
        terminalreporter.write_line(results.heading(on_gpu))
    for line in (line for result in measured for line in results.table(result, on_gpu)):
        terminalreporter.write_line(line)


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.pop("node", None)
    machine_info["rlhf_ext"] = machine()
