"""The report's charts, each an SVG image."""

import base64
import io
import itertools
import os
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rlhf_ext._report._run import RunView

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINES, _MARKERS = ("-", (0, (3, 1.5)), (0, (1, 1)), "-."), "osD^v"
_CHARTS = (
    ("step", "score", "Score", "The mean over each batch."),
    ("step", "eval/score", "Evaluation", "The mean score on the evaluation's prompts."),
    ("step", "divergence", "Divergence", "From the teacher, in nats a token."),
    ("step", "kl", "KL", "To the starting model, in nats a response."),
    ("step", "beta", "Beta", "The price of a nat of KL."),
    ("step", "clip_fraction", "Clip fraction", "Of the tokens, in the last epoch."),
    ("step", "explained_variance", "Explained variance", "Of the returns, by the critic."),
    ("step", "tied_groups", "Tied groups", "Their responses score the same, and teach nothing."),
    ("step", "cut_off", "Share cut off", "Responses that reached a limit."),
    ("step", "turns", "Turns", "The model's replies in an episode."),
    ("step", "tool_calls", "Tool calls", "In an episode."),
    ("step", "tool_failures", "Failed calls", "Calls that raised, or that were malformed."),
    ("kl", "score", "Score against KL", "A dot is a step. Up and to the left is better."),
    ("step", "entropy", "Entropy", "In nats a token. Near 0, the text no longer varies."),
    ("step", "labels", "Labels", "All answers so far."),
    ("step", "reward_accuracy", "Reward model's accuracy", "On held-out labels. Chance is 25%."),
    ("step", "win_rate", "Win rate", "Against the starting model, in the last 100 comparisons."),
)
_OF_LABELS = ("labels", "reward_accuracy", "win_rate")
_SHARES = (
    "clip_fraction",
    "cut_off",
    "tied_groups",
    "tool_failures",
    "reward_accuracy",
    "win_rate",
)
_NAME_WIDTH = 28  # Characters in a line of a legend.
_MARKED = ("score", *_OF_LABELS)


def _points(run: RunView, x: str, y: str) -> list[tuple[float, float]]:
    rows = run.evaluations if y.startswith("eval/") else run.metrics
    points = [(row[x], row[y]) for row in rows if x in row and y in row]
    return [] if y == "beta" and not any(beta for _, beta in points) else points


def _retrainings(run: RunView, x: str, y: str) -> list[int]:
    """The steps that were the first under a new reward model, if the chart marks them."""
    pairs = itertools.pairwise(run.metrics if x == "step" and y in _MARKED else ())
    return [new["step"] for old, new in pairs if old.get("reward_round") != new.get("reward_round")]


def _style(runs: Sequence[RunView], index: int, x: str, y: str) -> dict[str, Any]:
    """Earlier curves are wider and later ones broken, so that equal ones all show."""
    width = 1.3 + min(1.4, 4 / len(runs)) * (len(runs) - 1 - index)
    style: dict[str, Any] = {"color": runs[index].colour, "linewidth": width}
    style["linestyle"] = _LINES[index % len(_LINES)] if x == "step" else "none"
    if x != "step" or len(_points(runs[index], x, y)) == 1 or y.startswith("eval/"):
        style |= {"marker": _MARKERS[index % len(_MARKERS)], "fillstyle": "none"}
    return style | {"markersize": 2 + 2 * width}


def _image(runs: Sequence[RunView], x: str, y: str, title: str) -> str:
    names = short_names([run.name for run in runs])
    lines = sum(name.count("\n") + 1 for name in names)
    figure = Figure(figsize=(3.7, 2.5 + 0.17 * lines), layout="constrained")
    axes, legend, targets = figure.subplots(), list[Any](), dict[float, list[str]]()
    for index, run in enumerate(runs):
        if not (points := _points(run, x, y)):
            continue
        (curve,) = axes.plot(*zip(*points, strict=True), **_style(runs, index, x, y))
        legend.append((curve, names[index] + _of_count(run, y)))
        if y == "kl" and (target := run.config.get("target_kl")) and _points(run, x, "beta"):
            targets.setdefault(target, []).append(run.colour)
        for step in _retrainings(run, x, y):
            axes.axvline(
                step, color=run.colour, linestyle=":", linewidth=1, gid=f"retrained-{step}"
            )
    for target, (colour, *others) in targets.items():
        style: dict[str, Any] = {"linestyle": (0, (8, 4)), "linewidth": 0.7}
        line = axes.axhline(target, color="#666" if others else colour, **style)
        legend.append((line, f"target of {target:g}"))
    if y in _SHARES:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        high = min(max(axes.get_ylim()[1], 0.01), 1.02)
        axes.set_ylim(max(min(axes.get_ylim()[0], high - 0.05), -0.02 * high), high)
    if y in _OF_LABELS:
        axes.set_ylim(0, 1.02 if y in _SHARES else None)
    if y == "explained_variance":  # It has no lower bound, and one bad step would hide the rest.
        axes.set_ylim(max(axes.get_ylim()[0], -1), 1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=x == "step", min_n_ticks=1))
    axes.set(xlabel="KL" if x == "kl" else x, ylabel=title.removesuffix(" against KL")[-30:])
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if legend:
        options: dict[str, Any] = {"loc": "outside lower left", "frameon": False, "fontsize": 9}
        columns = 1 + all(len(name) < 16 for _, name in legend)
        figure.legend(*zip(*legend, strict=True), ncols=columns, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def short_names(names: Sequence[str]) -> list[str]:
    """Names for a legend. Long ones lose the words that all begin and end with, and wrap."""
    if max(map(len, names)) > _NAME_WIDTH and names[1:]:
        words = [re.split(r"(?<=[-_/ ])", name) for name in names]
        most = min(map(len, words)) - 1
        start = min(len(os.path.commonprefix(words)), most)  # noqa: RUF071
        end = min(len(os.path.commonprefix([x[::-1] for x in words])), most - start)  # noqa: RUF071
        before, after = ("\u2026" if count else "" for count in (start, end))
        names = [before + "".join(x[start : len(x) - end]) + after for x in words]
    return [textwrap.fill(name, _NAME_WIDTH) for name in names]


def _of_count(run: RunView, y: str) -> str:
    """For a legend: the count that a share is of."""
    counts = [row["reward_held_out"] for row in run.metrics if "reward_held_out" in row]
    if y == "win_rate":
        counts = [min(row["validation_queries"], 100) for row in run.metrics if y in row]
    if y not in ("reward_accuracy", "win_rate") or not counts:
        return ""
    return f", of {' to '.join(map(str, sorted({min(counts), max(counts)})))}"


def _warning(runs: Sequence[RunView], y: str) -> str:
    """Says why the curves of these runs do not compare, if they do not."""
    first, *others = (run.basis_of(y) for run in runs)
    if differing := [what for what in first if any(x[what] != first[what] for x in others)]:
        return f"The runs have different {' and '.join(differing)}, so these do not compare."
    return ""


# The browser draws the text, in any script, and a run's name is no formula.
@rc_context({"svg.fonttype": "none", "text.parse_math": False})
def charts(runs: Sequence[RunView]) -> list[dict[str, str]]:
    """Draws each chart that has a point. Returns its title, notes and image, as a data URL."""
    logged = {name for run in runs for row in (*run.metrics, *run.evaluations) for name in row}
    kinds = {"reward": "Before its weight, in each batch.", "eval": "On the evaluation's prompts."}
    parts = [
        ("step", name, name, kinds[kind])
        for name in sorted(logged - {"eval/score"})
        if (kind := name.partition("/")[0]) in kinds and "/" in name
    ]
    drawn = []
    for x, y, title, note in (*_CHARTS, *parts):
        if shown := [run for run in runs if _points(run, x, y)]:
            if any(_retrainings(run, x, y) for run in shown):
                note += " A dotted line marks a new reward model."
            texts = {"title": title, "note": note, "warning": _warning(shown, y)}
            drawn.append(texts | {"image": _image(runs, x, y, title)})
    return drawn
