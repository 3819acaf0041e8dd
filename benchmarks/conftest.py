import torch

from rlhf_ext import _backend


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.pop("node", None)
    machine_info["torch"] = torch.__version__
    machine_info["threads"] = torch.get_num_threads()
    machine_info["instruction_set"] = _backend.cpu.instruction_set()
    machine_info["gpu"] = torch.cuda.get_device_name() if torch.cuda.is_available() else None


def pytest_benchmark_update_json(output_json):
    # The quantiles are enough; every round's time would make megabytes.
    for benchmark in output_json["benchmarks"]:
        benchmark["stats"].pop("data", None)
