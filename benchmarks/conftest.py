from benchmarks.measuring import machine


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.pop("node", None)
    machine_info.update(machine())


def pytest_benchmark_update_json(output_json):
    # The quantiles are enough; every round's time would make megabytes.
    for benchmark in output_json["benchmarks"]:
        benchmark["stats"].pop("data", None)
