"""The docs' tables and figures as Markdown, from benchmarks/results. Each has a block's name."""

import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.suite import FLOAT32
from rlhf_ext._bench.contenders import CHUNKED, COMPILED, EAGER, FLOOR, OURS
from rlhf_ext._bench.results import Result, figure

RESULTS = Path(__file__).with_name("results")
_BUILT_IN = (OURS, EAGER, CHUNKED, COMPILED, FLOOR)


def load(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def results_in(table: str) -> list[Result]:
    return [result for result in load("speed-cpu")["results"] if result["table"] == table]


def median(result: Result, name: str = OURS) -> float:
    return result["contenders"][name]["call_us"][1]


def find(table: str, op: str, shape: Sequence[int]) -> Result:
    """The first result of that op and shape."""
    return next(r for r in results_in(table) if (r["op"], r["shape"]) == (op, list(shape)))


def fastest_peer(result: Result) -> str | None:
    peers = [name for name in result["contenders"] if name not in _BUILT_IN]
    return min(peers, key=lambda name: median(result, name), default=None)


def ratio(result: Result, name: str | None) -> str:
    return figure(median(result, name) / median(result), 2) if name in result["contenders"] else ""


def _markdown(headings: Sequence[str], rows: Iterable[Sequence[str]], text: int) -> str:
    """The first `text` columns are aligned left, and the rest right."""
    rule = ["---"] * text + ["--:"] * (len(headings) - text)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _shape(sizes: Sequence[int]) -> str:
    return " x ".join(f"{size:,}" for size in sizes)


def _op(result: Result) -> str:
    notes = ["with backward"] * result["backward"] + ["holes"] * result["holes"]
    notes += [result["dtype"]] * (result["dtype"] != "float32" and result["table"] != "dtypes")
    notes += [f"{result['mask_dtype']} mask"] * (
        result["mask_dtype"] != "bool" and result["table"] != "dtypes"
    )
    notes += [f"lam {result['lam']:g}"] * (result["lam"] != 0.95)
    return ", ".join([f"`{result['op']}`", *notes])


def _time(result: Result) -> str:
    low, middle, high = result["contenders"][OURS]["call_us"]
    return f"{figure(middle)} ± {(high - low) / middle / 2:.0%}"


def _against_all(found: list[Result]) -> str:
    names = [
        name for name in _BUILT_IN[1:] if any(name in result["contenders"] for result in found)
    ]
    on_device = ["on the device, µs", "of a copy's speed"] * any("copy_us" in r for r in found)

    def row(result: Result) -> list[str]:
        peer = fastest_peer(result)
        cells = [_op(result), _shape(result["shape"]), _time(result)]
        if on_device:
            ours, copy = result["contenders"][OURS]["device_us"], result.get("copy_us")
            cells.append(figure(ours[1]) if ours else "")
            cells.append(f"{copy / ours[1]:.0%}" if ours and copy else "")
        cells += [ratio(result, name) for name in names]
        return [*cells, f"{ratio(result, peer)} ({peer})" if peer else ""]

    return _markdown(["op", "shape", "µs", *on_device, *names, "fastest peer"], map(row, found), 2)


def _described(name: str) -> str:
    machine = load(name)["machine"]
    cpu = "{threads} threads of an {cpu} ({instruction_set})".format(**machine)
    versions = ", ".join(f"{package} {number}" for package, number in machine["versions"].items())
    return f"{machine['gpu'] or cpu}, at commit {machine['commit']}: {versions}."


def smallest() -> str:
    cells: dict[tuple[str, str], list[str]] = {}
    for result in results_in("smallest"):
        key = (f"`{result['op']}`", _shape(result["shape"]))
        cells.setdefault(key, []).extend([figure(median(result)), ratio(result, EAGER)])
    rows = ([*key, *found, "", ""][:6] for key, found in cells.items())
    return _markdown(["op", "shape", "forward, µs", "eager", "with backward, µs", "eager"], rows, 2)


def _grouped(table: str, key: Callable[[Result], tuple[str, ...]]) -> dict[Any, list[Result]]:
    groups: dict[Any, list[Result]] = {}
    for result in results_in(table):
        groups.setdefault(key(result), []).append(result)
    return groups


def dtypes() -> str:
    groups = _grouped("dtypes", lambda result: (_op(result), _shape(result["shape"])))
    rows = (
        [*key, *(figure(median(result) / median(result, FLOAT32), 2) for result in group)]
        for key, group in groups.items()
    )
    return _markdown(["op", "shape", "bfloat16", "bfloat16 and an int64 mask"], rows, 2)


def growth() -> str:
    found = results_in("growth")
    series = [found[first::4] for first in range(4)]

    def row(group: list[Result]) -> list[str]:
        cells = (f"{figure(median(result))} ({figure(median(result, FLOOR))})" for result in group)
        return [_op(group[0]), " to ".join(_shape(group[i]["shape"]) for i in (0, -1)), *cells]

    headings = ["op", "shapes", "µs (the floor's)", "x 10", "x 100", "x 1,000"]
    return _markdown(headings, map(row, series), 2)


def memory() -> str:
    def row(run: Result) -> list[str]:
        megabytes = (f"{run[key]:,.1f}" for key in ("forward_mb", "with_backward_mb"))
        return [f"`{run['op']}`", _shape(run["shape"]), run["by"], *megabytes]

    headings = ["op", "shape", "by", "forward, MB", "with backward, MB"]
    return _markdown(headings, map(row, load("memory-cpu")["results"]), 3)


def _layer_seconds(run: Result) -> dict[str, float]:
    return {name: statistics.median(x["seconds"]) for name, x in run["contenders"].items()}


def layer() -> str:
    runs = load("layer-cpu")["results"]
    rivals = list(runs[0]["contenders"])[1:]

    def row(run: Result) -> list[str]:
        seconds = _layer_seconds(run)
        peak = {name: f"{x['peak_mb']:,}" for name, x in run["contenders"].items()}
        cells = {k: f"{figure(x / seconds[OURS], 2)} ({peak[k]} MB)" for k, x in seconds.items()}
        return [run["case"], figure(seconds[OURS]), peak[OURS], *(cells.get(k, "") for k in rivals)]

    table = _markdown(["case", "seconds", "MB", *rivals], map(row, runs), 1)
    return f"{_described('layer-cpu')}\n\n{table}"


def step() -> str:
    sides = load("step-cpu")["results"]

    def share(side: Result, seconds: float) -> str:
        return f"{figure(1e3 * seconds)} ({figure(100 * seconds / side['seconds'], 2)}%)"

    ops = sorted(sides[0]["op_seconds"], key=sides[0]["op_seconds"].get, reverse=True)
    rows = [[f"`{op}`", *(share(side, side["op_seconds"][op]) for side in sides)] for op in ops]
    rest = (share(side, side["seconds"] - sum(side["op_seconds"].values())) for side in sides)
    rows.append(["the model, sampling and Adam", *rest])
    spans = (
        "{} ({} to {})".format(*(figure(1e3 * s) for s in [x["seconds"], *x["range"]]))
        for x in sides
    )
    rows.append(["the whole step (its range)", *spans])
    rows.append(
        ["peak MB beyond the models and Adam's state", *(f"{x['peak_mb']:,}" for x in sides)]
    )
    table = _markdown(["ms a step", "with the ops", "with log-probs from `log_softmax`"], rows, 1)
    return f"{_described('step-cpu')}\n\n{table}"


def _episodes_a_second(side: Result) -> float:
    return side["batch_size"] / statistics.median(side["seconds"])


def _against_trl(name: str) -> str:
    def row(side: Result) -> list[str]:
        times = (f(side["seconds"]) for f in (statistics.median, min, max))
        step = "{} ({} to {})".format(*map(figure, times))
        name = f"{side['by']} {side.get('version', '')}".strip()
        return [name, step, figure(_episodes_a_second(side), 2), f"{side['peak_mb']:,}"]

    sides = load(name)["results"]
    table = _markdown(["", "seconds a step", "episodes a second", "peak MB"], map(row, sides), 1)
    return f"{_described(name)}\n\n{table}"


def profile() -> str:
    ours = load("trl-cpu")["results"][0]
    whole = statistics.fmean(ours["seconds"])
    parts = ours["profile"] | {"all else": whole - sum(ours["profile"].values())}
    rows = ([name, f"{seconds:.2f}", f"{seconds / whole:.1%}"] for name, seconds in parts.items())
    return _markdown(["part of our step", "seconds", "share"], rows, 1)


def gpu() -> str:
    names = [
        name for name in ("headline-cuda", "speed-cuda") if (RESULTS / f"{name}.json").exists()
    ]
    if not names:
        return "**GPU speed is unmeasured.** The CUDA kernels have not run on a real GPU."
    tables = (f"{_described(name)}\n\n{_against_all(load(name)['results'])}" for name in names)
    return "\n\n".join(tables)


def hosts() -> str:
    def row(run: Result) -> list[str]:
        times = [figure(run[side] / 1e3) for side in ("theirs_us", "ours_us")]
        gain = figure(run["theirs_us"] / run["ours_us"], 2)
        return [f"{run['host']} {run['version']}", run["what"], _shape(run["shape"]), *times, gain]

    runs = [run for venv in ("verl", "torchrl") for run in load(f"hosts-{venv}-cpu")["results"]]
    headings = ["host", "call", "shape", "its own, ms", "ours, ms", "gain"]
    return f"{_described('hosts-verl-cpu')}\n\n{_markdown(headings, map(row, runs), 3)}"


def headline() -> str:
    scan, loss = find("scans", "gae", (64, 1024)), find("losses", "ppo_loss", (256, 4096))
    logits = find("vocabulary", "token_logprobs_and_entropy", (1024, 50_257))
    ours, plain = load("memory-cpu")["results"][:2]
    frozen = _layer_seconds(load("layer-cpu")["results"][0])
    fused, unfused = (side["seconds"] for side in load("step-cpu")["results"])
    trainer, peer = load("trl-cpu")["results"]
    gain = _episodes_a_second(trainer) / _episodes_a_second(peer)
    grouped, newest = load("grpo-cpu")["results"]
    grpo_gain = _episodes_a_second(grouped) / _episodes_a_second(newest)
    return "\n".join(
        [
            f"- `gae` at 64 x 1,024 takes {figure(median(scan), 2)} µs: {ratio(scan, EAGER)} times "
            f"as fast as the usual Python loop, and {ratio(scan, CHUNKED)} times as fast as\n"
            "  the best plain PyTorch we can write.",
            f"- `ppo_loss` with backward, at 256 x 4,096, is {ratio(loss, EAGER)} times as fast as "
            f"eager and {ratio(loss, COMPILED)} times `torch.compile`.",
            f"- Log-probs and entropy at {_shape(logits['shape'])} are {ratio(logits, EAGER)} "
            "times as fast as eager.\n  At "
            f"{_shape(ours['shape'])} they take {ours['forward_mb']} MB, not "
            f"{plain['forward_mb']:,.0f} MB.",
            "- Under a frozen weight, the fused output layer with backward is "
            f"{figure(frozen[EAGER] / frozen[OURS], 2)} times as fast as the unfused one,\n"
            f"  and {figure(frozen['TRL'] / frozen[OURS], 2)} times TRL's.",
            "- A training step is mostly the model: the ops make a distilgpt2 step "
            f"{figure(unfused / fused, 2)} times as fast.",
            f"- The trainer is {figure(gain, 2)} times as fast as TRL 1.12's PPO, in "
            f"{trainer['peak_mb'] / peer['peak_mb']:.0%} of the memory, partly as its critic\n"
            f"  shares the policy's trunk. With GRPO it is {figure(grpo_gain, 2)} times as fast as "
            f"TRL {newest['version'].removesuffix('.0')}.",
        ]
    )


BLOCKS: dict[str, Callable[[], str]] = {
    "machine": lambda: _described("speed-cpu"),
    "scans": lambda: _against_all(results_in("scans")),
    "losses": lambda: _against_all(results_in("losses")),
    "vocabulary": lambda: _against_all(results_in("vocabulary")),
    **{f.__name__: f for f in (smallest, dtypes, growth, memory, step, gpu, hosts, headline)},
    **{f.__name__: f for f in (layer, profile)},
    "trl": lambda: _against_trl("trl-cpu"),
    "patch": lambda: _against_trl("patch-cpu"),
    "patch_tiny": lambda: _against_trl("patch-tiny-cpu"),
    "grpo": lambda: _against_trl("grpo-cpu"),
}
