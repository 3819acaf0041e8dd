"""The report: one HTML page that needs no other file and no network."""

import itertools
import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import torch

from rlhf_ext import _runs, gae
from rlhf_ext._data import STYLES, blocks_of, side_by_side, turn, unsigned_zeros, write_text
from rlhf_ext._errors import UserValueError
from rlhf_ext._report import _charts, _figures
from rlhf_ext._report._run import RunView

_NOTCHES = 20  # Steps of the lambda slider.
_PAIRS, _ALONE = 8, 4  # The rows of a table of responses.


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


def _credit(run: RunView) -> dict[str, Any]:
    """The saved responses of a run with a critic, with their advantages and the colours' scale."""
    assert run.after
    responses = [
        response | {"advantages": _advantages(response, run.after["gamma"])}
        for response in run.after["responses"]
    ]
    # One scale for every lambda, so that the slider shows the spread growing.
    sizes = sorted(abs(a) for response in responses for a in response["advantages"][-1])
    scale = round(sizes[len(sizes) * 9 // 10], 3) or 1
    return {"run": run, "responses": responses, "scale": scale}


def _formatted(form: str, *values: object) -> str:
    return unsigned_zeros(form % values)


def _tables(run: RunView) -> list[dict[str, Any]]:
    """The responses to show: in pairs where they answer one prompt, and otherwise in two lists."""
    saved = [samples for samples in (run.before, run.after) if samples]
    found = list(map(_runs.first_to_each_prompt, saved))
    if run.is_paired and (both := [prompt for prompt in found[0] if prompt in found[1]]):
        rows = [[side[prompt] for side in found] for prompt in both[:_PAIRS]]
        return [{"title": _figures.title_of_change(saved[1]), "rows": rows}]
    return [
        {"title": _figures.title_of(samples), "rows": [[one] for one in own.values()][:_ALONE]}
        for samples, own in zip(saved, found, strict=True)
    ]


def _settings(runs: Sequence[RunView]) -> dict[bool, dict[str, list[str]]]:
    """Each setting's value in each run, by whether the runs differ in it."""
    found: dict[bool, dict[str, list[str]]] = {True: {}, False: {}}
    for name in sorted({name for run in runs for name in run.config}):
        values = [_setting_text(run.config.get(name)) for run in runs]
        known = {text for text, run in zip(values, runs, strict=True) if run.config}
        found[len(known) > 1][name] = values if len(known) > 1 else [*known]
    return found


def _setting_text(value: Any) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def write_report(folders: Sequence[Path], out: Path | None) -> Path:
    """Writes the report about the runs in `folders`, and returns its path."""
    out = out or folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserValueError(f"--out must name an .html file, got {out}")
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    runs = list(map(RunView, folders, names, itertools.cycle(_charts.COLOURS)))
    credited = [_credit(run) for run in runs if run.has_critic and run.after]
    lam = credited[0]["run"].after["lam"] if credited else 1
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).parent, STYLES.parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["format"] = _formatted
    helpers = _figures.lines_of, _figures.title_of, blocks_of, side_by_side, turn
    pages.globals |= {helper.__name__: helper for helper in helpers} | {"tables_of": _tables}
    page = pages.get_template("report.html").render(
        runs=runs,
        methods=", ".join(dict.fromkeys(run.method for run in runs if run.method)),
        charts=_charts.charts(runs),
        credited=credited,
        settings=_settings(runs),
        notches=_NOTCHES,
        lam=round(lam * _NOTCHES) / _NOTCHES,
        nonce=secrets.token_hex(16),
    )
    write_text(out, page)
    return out
