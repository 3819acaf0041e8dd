"""The docs' tables and figures as Markdown, from benchmarks/results. Each has a block's name."""

import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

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
    notes += [result["dtype"]] * (result["dtype"] != "float32")
    notes += [f"{result['mask_dtype']} mask"] * (result["mask_dtype"] != "bool")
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


def memory() -> str:
    def row(run: Result) -> list[str]:
        megabytes = (f"{run[key]:,.1f}" for key in ("forward_mb", "with_backward_mb"))
        return [f"`{run['op']}`", _shape(run["shape"]), run["by"], *megabytes]

    headings = ["op", "shape", "by", "forward, MB", "with backward, MB"]
    table = _markdown(headings, map(row, load("memory-cpu")["results"]), 3)
    return f"{_described('memory-cpu')}\n\n{table}"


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


def prefixes() -> str:
    def row(run: Result) -> list[str]:
        seconds = _layer_seconds(run)
        peak = {name: f"{x['peak_mb']:,}" for name, x in run["contenders"].items()}
        cells = (
            f"{figure(seconds[k] / seconds[OURS], 2)} ({peak[k]} MB)" if k in seconds else ""
            for k in (EAGER, "fused", "unshared")
        )
        return [run["case"], figure(seconds[OURS]), peak[OURS], *cells]

    *runs, long = load("prefixes-cpu")["results"]
    headings = ["case", "seconds", "MB", "own forward", "fused layer", "not shared"]
    many, one = (long["contenders"][name]["peak_mb"] for name in (OURS, EAGER))
    return (
        f"{_described('prefixes-cpu')}\n\n{_markdown(headings, map(row, runs), 1)}\n\n"
        f"In that Llama, 32 responses of 16 to a prefix of 4,096 take {many:,} MB, and one such "
        f"row takes {one:,} MB."
    )


def patch() -> str:
    def row(run: Result, side: str) -> list[str]:
        own = run["contenders"][side]
        parts = (own["seconds"][part] for part in ("sampling", "forward", "backward", "step"))
        gain = figure(_patch_gain(run), 2) if side == "patched" else ""
        name = run["case"] if side == "TRL" else "the same, patched"
        return [name, *map(figure, parts), f"{own['peak_mb']:,}", gain]

    runs = load("patch-cpu")["results"]
    headings = ["work", "sampling", "forward", "backward", "step", "peak MB", "times as fast"]
    rows = (row(run, side) for run in runs for side in ("TRL", "patched"))
    return f"{_described('patch-cpu')}\n\n{_markdown(headings, rows, 1)}"


def _patch_gain(run: Result) -> float:
    theirs, ours = (run["contenders"][side]["seconds"]["step"] for side in ("TRL", "patched"))
    return theirs / ours


def sampling() -> str:
    def row(run: Result) -> list[str]:
        seconds = _layer_seconds(run)

        def beside(name: str) -> str:
            own = run["contenders"][name]
            return f"{figure(own['linear_share'] * seconds[name], 2)} s, {own['peak_mb']:,} MB"

        rivals = (f"{figure(seconds[k] / seconds[OURS], 2)} ({beside(k)})" for k in [*seconds][1:])
        return [run["case"], f"{figure(seconds[OURS], 2)} ({beside(OURS)})", *rivals]

    headings = ["case", "seconds", "`generate`", "`generate_batch`"]
    held = [
        run | {"case": f"{run['case']}, on AVX2"} for run in load("sampling-avx2-cpu")["results"]
    ]
    table = _markdown(headings, map(row, load("sampling-cpu")["results"] + held), 1)
    return f"{_described('sampling-cpu')}\n\n{table}"


def _episodes_a_second(side: Result) -> float:
    return side["batch_size"] / statistics.median(side["seconds"])


def steps() -> str:
    """Each whole step beside its rival in the same run. The times of two runs do not compare."""
    work = {"trl": "our PPO, and TRL's", "grpo": "our GRPO, and TRL's"}

    def row(name: str) -> list[str]:
        run = load(f"{name}-cpu")
        ours, theirs = run["results"]
        gain = figure(_episodes_a_second(ours) / _episodes_a_second(theirs), 2)
        memory = f"{ours['peak_mb']:,} against {theirs['peak_mb']:,}"
        return [work[name], theirs["version"], run["machine"]["commit"], gain, memory]

    return _markdown(["a step of", "TRL", "commit", "times as fast", "peak MB"], map(row, work), 3)


def _second_over_first(name: str) -> float:
    first, second = (statistics.median(row["seconds"]) for row in load(name)["results"])
    return second / first


def episodes() -> str:
    ours, theirs = load("episodes-cpu")["results"]
    seconds = [figure(statistics.median(side["seconds"]), 2) for side in (ours, theirs)]
    return (
        f"{_described('episodes-cpu')}\n\nSampling takes {seconds[0]} s, and {seconds[1]} s in "
        f"TRL {theirs['trl']}: {figure(_second_over_first('episodes-cpu'), 2)} times as fast.\n"
        "With half of its groups tied, an update takes "
        f"{_second_over_first('tied-cpu'):.0%} of the time."
    )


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
        gain = figure(run["theirs_us"] / run["ours_us"], 2)
        return [
            run["host"],
            run["what"].removesuffix(", with backward"),
            _shape(run["shape"]),
            gain,
        ]

    runs = [run for venv in ("verl", "torchrl") for run in load(f"hosts-{venv}-cpu")["results"]]
    headings = ["host", "call", "shape", "times as fast"]
    return f"{_described('hosts-verl-cpu')}\n\n{_markdown(headings, map(row, runs), 3)}"


def headline() -> str:
    scan, loss = find("scans", "gae", (64, 1024)), find("losses", "ppo_loss", (256, 4096))
    logits = find("vocabulary", "token_logprobs_and_entropy", (1024, 50_257))
    ours, plain = load("memory-cpu")["results"][:2]
    frozen, *others = map(_layer_seconds, load("layer-cpu")["results"])

    def over_divergences(name: str) -> str:
        gains = [seconds[name] / seconds[OURS] for seconds in others[-6:]]
        return f"{figure(min(gains), 2)} to {figure(max(gains), 2)}"

    shared = _layer_seconds(load("prefixes-cpu")["results"][0])
    short, long = load("patch-cpu")["results"]
    trl = short["contenders"]["TRL"]["version"].removesuffix(".0")
    trainer, peer = load("trl-cpu")["results"]
    gain = _episodes_a_second(trainer) / _episodes_a_second(peer)
    grouped, newest = load("grpo-cpu")["results"]
    grpo_gain = _episodes_a_second(grouped) / _episodes_a_second(newest)
    drawn = map(_layer_seconds, load("sampling-cpu")["results"][:4])
    sampling_gains = [seconds["generate"] / seconds[OURS] for seconds in drawn]
    return "\n".join(
        [
            f"- For groups of 8 or 16 responses, `hf.sample` is {figure(min(sampling_gains), 2)} "
            f"to {figure(max(sampling_gains), 2)} times as fast as `generate`.\n"
            "  It gains most on long prompts.",
            "- For 8 responses of 32 tokens to a prompt of 256, `hf.logprobs` with backward is "
            f"{figure(shared[EAGER] / shared[OURS], 2)} times as fast\n  as the model's own "
            "logits.",
            f"- With one line, a whole GRPO step of TRL {trl} is {figure(_patch_gain(short), 2)} "
            "times as fast, on distilgpt2 with 4 prompts of 128 tokens,\n  8 responses of 64 to "
            "each, and micro-batches of 4. The gain grows with the prompts' length and falls with "
            f"the responses':\n  it is {figure(_patch_gain(long), 2)} for SmolLM2-135M with LoRA "
            "and responses of 256.",
            f"- On that distilgpt2 batch, a GRPO step of our own trainer is {figure(grpo_gain, 2)} "
            f"times as fast as one of TRL {newest['version'].removesuffix('.0')}.\n  It samples "
            f"episodes of four turns {figure(_second_over_first('episodes-cpu'), 2)} times as fast "
            "as TRL's tool loop.",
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
            f"- The fused divergences are {over_divergences(EAGER)} times as fast as the unfused "
            f"ones, {over_divergences('Liger')} times\n  Liger's and {over_divergences('TRL')} "
            "times TRL's.",
            f"- The trainer is {figure(gain, 2)} times as fast as TRL 1.12's PPO, in "
            f"{trainer['peak_mb'] / peer['peak_mb']:.0%} of the memory, partly as its critic\n"
            "  shares the policy's trunk.",
        ]
    )


BLOCKS: dict[str, Callable[[], str]] = {
    "machine": lambda: _described("speed-cpu"),
    "scans": lambda: _against_all(results_in("scans")),
    "losses": lambda: _against_all([r for r in results_in("losses") if r["shape"][0] > 64]),
    "vocabulary": lambda: _against_all(results_in("vocabulary")),
    **{f.__name__: f for f in (sampling, prefixes, patch, layer, memory)},
    **{f.__name__: f for f in (steps, episodes, gpu, hosts, headline)},
}
