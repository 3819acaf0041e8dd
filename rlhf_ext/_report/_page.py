"""The report: one HTML page that needs no other file and no network."""

import itertools
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import torch

from rlhf_ext import _runs, gae
from rlhf_ext._data import read_json, write_text
from rlhf_ext._errors import UserValueError
from rlhf_ext._report import _charts
from rlhf_ext._settings import read_toml

_TEMPLATE = Path(__file__).with_name("report.html")
_NOTCHES = 20  # Steps of the lambda slider.
_PAIRS = 8


def _advantages(response: _runs.Response, gamma: float) -> list[list[float]]:
    """Computes a response's advantages, with a row for each lambda on the slider."""
    lam = torch.linspace(0, 1, _NOTCHES + 1)
    rewards, values = (
        torch.tensor(response[k]).expand(len(lam), -1) for k in ("rewards", "values")
    )
    bootstrap = response["bootstrap_value"]
    advantages, _ = gae(
        rewards,
        values,
        gamma=gamma,
        lam=lam,
        truncated=torch.full_like(lam, bootstrap is not None),
        bootstrap_values=torch.full_like(lam, bootstrap or 0),
    )
    return (advantages.double().round(decimals=3) + 0).tolist()


def _formatted(form: str, *values: object) -> str:
    """`form % values`, without the sign of a number that is rounded to 0."""
    return re.sub(r"[-+](?=0(\.0+)?(?![\d.]))", "", form % values)


def _pairs(before: dict[str, Any] | None, after: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Some prompts, each with its first response before and after. Those with both come first."""
    rows: dict[str, dict[str, Any]] = {}
    for side, samples in (("after", after), ("before", before)):
        for response in samples["responses"] if samples else ():
            row = rows.setdefault(response["prompt"], {"prompt": response["prompt"]})
            row.setdefault(side, response)
    return sorted(rows.values(), key=len, reverse=True)[:_PAIRS]


def _metrics(folder: Path) -> list[dict[str, Any]]:
    """Each step's metrics, with the number of labels of all kinds."""
    rows = _runs.read_metrics(folder)
    for row in rows:
        if counts := [
            n for key, n in row.items() if key.startswith("labels_") and key != "labels_due"
        ]:
            row["labels"] = sum(counts)
    # Earlier releases logged no count with the accuracy, but the last model's summary has one.
    if (path := folder / "reward" / _runs.SUMMARY).exists() and (summary := read_json(path)):
        for row in rows:
            if row.get("reward_round") == summary.get("round") and summary.get("held_out"):
                row.setdefault("reward_held_out", summary["held_out"])
    return rows


def _reward_of(config: dict[str, Any], name: str) -> str:
    if "labeler" in config:  # No two runs learn the same.
        return f"learned in {name}, from {config['labeler']}"
    label = f" ({config['reward_label']})" if "reward_label" in config else ""
    rewards, weights = (
        config.get("reward") or "the default classifier",
        config.get("reward_weights"),
    )
    named = rewards if isinstance(rewards, str) else " + ".join(rewards)
    return named + label + f", weighted {weights}" * bool(weights)


def _run(folder: Path, name: str, colour: str) -> dict[str, Any]:
    has_config = (folder / _runs.CONFIG).exists()
    config = read_toml(folder / _runs.CONFIG) if has_config else {}
    facts = config.pop("run", None)
    has_begun = isinstance(facts, dict) and facts.get("command") == "train"
    if not (has_begun or (folder / _runs.METRICS).is_file()):
        raise UserValueError(f"{folder} holds no run of `train`: it has no {_runs.METRICS}")
    before, after = (_runs.read_samples(folder / file) for file in (_runs.BEFORE, _runs.AFTER))
    run: dict[str, Any] = {
        "name": name,
        "colour": colour,
        "config": config,
        "before": before,
        "after": after,
        "pairs": _pairs(before, after),
        "metrics": _metrics(folder),
        "reward": _reward_of(config, name),
    }
    # Older files do not say which reward model scored them.
    last = run["metrics"][-1].get("reward_round", 0) if run["metrics"] else 0
    run["two_scales"] = bool(
        before and after and before.get("reward_round", 0) != after.get("reward_round", last)
    )
    run["has_critic"] = bool(after and after.get("advantage", "gae") == "gae")
    if after and run["has_critic"]:
        for response in after["responses"]:
            response["advantages"] = _advantages(response, after["gamma"])
        # One scale for every lambda, so that the slider shows the spread growing.
        sizes = sorted(abs(a) for r in after["responses"] for a in r["advantages"][-1])
        run["scale"] = round(sizes[len(sizes) * 9 // 10], 3) or 1
    return run


def write_report(folders: Sequence[Path], out: Path | None) -> Path:
    """Writes the report about the runs in `folders`, and returns its path."""
    out = out or folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserValueError(f"--out must name an .html file, got {out}")
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    runs = list(map(_run, folders, names, itertools.cycle(_charts.COLOURS)))

    def series(run: dict[str, Any]) -> _charts.Series:
        target = run["config"].get("target_kl")
        start = (run["before"] or {}).get("evaluation")
        metrics = [{"step": 0, **start}] + run["metrics"] if start else run["metrics"]
        return _charts.Series(
            run["name"], metrics, run["colour"], None if target == "none" else target
        )

    one_reward = len({run["reward"] for run in runs}) == 1
    lam = next((run["after"]["lam"] for run in runs if run["after"]), 0.95)
    pages = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters["format"] = _formatted
    page = pages.from_string(_TEMPLATE.read_text("utf-8")).render(
        runs=runs,
        charts=_charts.charts(list(map(series, runs)), one_reward),
        notches=_NOTCHES,
        lam=round(lam * _NOTCHES) / _NOTCHES,
        nonce=secrets.token_hex(16),
    )
    write_text(out, page)
    return out
