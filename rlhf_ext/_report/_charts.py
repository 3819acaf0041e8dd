"""The report's charts, each an SVG image."""

import base64
import io
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINES, _MARKERS = ("-", (0, (3, 1.5)), (0, (1, 1)), "-."), "osD^v"
_CHARTS = (
    ("step", "score", "Score", "The mean over each batch."),
    ("step", "eval/score", "Evaluation", "The mean score on the evaluation's prompts."),
    ("step", "kl", "KL", "In nats a response. A thin, level line is the target."),
    ("step", "beta", "Beta", "The price of a nat of KL."),
    ("step", "clip_fraction", "Clip fraction", "Of the tokens, in the last epoch."),
    ("step", "explained_variance", "Explained variance", "Of the returns, by the critic."),
    ("step", "tied_groups", "Tied groups", "Their responses score the same, and teach nothing."),
    ("step", "cut_off", "Share cut off", "Responses that reached the length limit."),
    ("kl", "score", "Score against KL", "A dot is a step. Up and to the left is better."),
    ("step", "entropy", "Entropy", "In nats a token. Near 0, the text no longer varies."),
    ("step", "labels", "Labels", "All answers so far."),
    ("step", "reward_accuracy", "Reward model's accuracy", "On held-out labels. Chance is 25%."),
    ("step", "win_rate", "Win rate", "Against the starting model, in the last 100 comparisons."),
)
_OF_LABELS = ("labels", "reward_accuracy", "win_rate")
_IF_LOGGED = ("eval/score", "explained_variance", "tied_groups", *_OF_LABELS)
_SHARES = ("clip_fraction", "cut_off", "tied_groups", "reward_accuracy", "win_rate")
_MARKED = ("score", *_OF_LABELS)


class Series(NamedTuple):
    """One run's data in the charts."""

    name: str
    metrics: list[dict[str, Any]]
    colour: str
    target_kl: float | None

    @property
    def retrainings(self) -> list[int]:
        """The steps that were the first under a new reward model."""
        pairs = itertools.pairwise(self.metrics)
        return [
            new["step"]
            for old, new in pairs
            if old["step"] and old.get("reward_round") != new.get("reward_round")
        ]


def _image(runs: Sequence[Series], x: str, y: str, title: str) -> str:
    figure = Figure(figsize=(3.7, 2.6 + 0.1 * len(runs)), layout="constrained")
    axes, legend = figure.subplots(), list[Any]()
    for index, run in enumerate(runs):
        points = [(row[x], row[y]) for row in run.metrics if x in row and y in row]
        if not points:
            continue
        # Earlier curves are wider and later ones broken, so that equal ones all show.
        width = 1.3 + 0.6 * min(len(runs) - 1 - index, 2)
        style: dict[str, Any] = {
            "color": run.colour,
            "linewidth": width,
            "markersize": 2 + 2 * width,
        }
        style["linestyle"] = _LINES[index % len(_LINES)] if x == "step" else "none"
        if x != "step" or len(points) == 1 or y.startswith("eval/"):
            style |= {"marker": _MARKERS[index % len(_MARKERS)], "fillstyle": "none"}
        legend.append((*axes.plot(*zip(*points, strict=True), **style), _named(run, y)))
        if y == "kl" and run.target_kl is not None:
            axes.axhline(run.target_kl, color=run.colour, linestyle=(0, (8, 4)), linewidth=0.7)
        for step in run.retrainings if x == "step" and y in _MARKED else ():
            axes.axvline(
                step, color=run.colour, linestyle=":", linewidth=1, gid=f"retrained-{step}"
            )
    if y in _SHARES:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, -0.02 * high), high)
    if y in _OF_LABELS:
        axes.set_ylim(0, 1.02 if y in _SHARES else None)
    if y == "explained_variance":  # It has no lower bound, and one bad step would hide the rest.
        axes.set_ylim(max(axes.get_ylim()[0], -1), 1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=x == "step"))
    axes.set(xlabel="KL" if x == "kl" else x, ylabel=title.removesuffix(" against KL")[-30:])
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if legend:
        options: dict[str, Any] = {"loc": "outside lower left", "frameon": False, "fontsize": 9}
        columns = 1 + all(len(name) < 20 for _, name in legend)
        figure.legend(*zip(*legend, strict=True), ncols=columns, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _named(run: Series, y: str) -> str:
    """A run's entry in a legend. A share comes with the count that it is of."""
    name = "\u2026" * (len(run.name) > 24) + run.name[-24:]
    counts = [row["reward_held_out"] for row in run.metrics if "reward_held_out" in row]
    if y == "win_rate":
        counts = [min(row["validation_queries"], 100) for row in run.metrics if y in row]
    if y not in ("reward_accuracy", "win_rate") or not counts:
        return name
    return f"{name}, of {' to '.join(map(str, sorted({min(counts), max(counts)})))}"


# The browser draws the text, in any script, and a run's name is no formula.
@rc_context({"svg.fonttype": "none", "text.parse_math": False})
def charts(runs: Sequence[Series], one_reward: bool) -> list[dict[str, str]]:
    """Draws every chart. Returns each one's title, note and image, as a data URL."""
    logged = {name for run in runs for row in run.metrics for name in row}

    def noted(x: str, y: str, note: str) -> str:
        marked = x == "step" and y in _MARKED and any(run.retrainings for run in runs)
        return note + " A dotted line marks a new reward model." * marked

    kinds = {"reward": "Before its weight, in each batch.", "eval": "On the evaluation's prompts."}
    parts = [
        ("step", name, name, kinds[kind])
        for name in sorted(logged - {"eval/score"})
        if (kind := name.partition("/")[0]) in kinds and "/" in name
    ]
    mixed = "" if one_reward else "The runs have different rewards: their scores do not compare."
    return [
        {
            "title": title,
            "note": noted(x, y, note),
            "warning": mixed if y == "score" else "",
            "image": _image(runs, x, y, title),
        }
        for x, y, title, note in (*_CHARTS, *parts)
        if logged and (y in logged or y not in _IF_LOGGED)
    ]
