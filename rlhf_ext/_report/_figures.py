"""The figures at the head of a run. Each line of them names its step and its prompts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlhf_ext._data import unsigned_zeros
from rlhf_ext._report._run import RunView, is_a_batch

# A key of the metrics or the samples, with its name on the page and its format.
_FIGURES = (
    ("score", "score", "+.2f"),
    ("divergence", "divergence", ".3f"),
    ("kl", "KL", ".1f"),
    ("cut_off", "cut off", ".0%"),
    ("turns", "turns", ".1f"),
    ("tool_calls", "tool calls", ".1f"),
    ("tool_failures", "failed calls", ".0%"),
    ("count", "responses", "d"),
)


class Line(NamedTuple):
    """Figures that were measured together."""

    title: str
    figures: dict[str, str]


def _figures(rows: Sequence[Mapping[str, Any]], prefix: str = "") -> dict[str, str]:
    """The figures that all `rows` have. Of two rows, each figure is a change."""
    return {
        name: " \u2192 ".join(unsigned_zeros(format(row[prefix + key], form)) for row in rows)
        for key, name, form in _FIGURES
        if all(prefix + key in row for row in rows)
    }


def _moment(step: int) -> str:
    return f"after step {step}" if step else "before training"


def _in_step(step: int) -> str:
    return f"In step {step}, before its update, on that step's prompts"


def title_of(samples: Mapping[str, Any]) -> str:
    """When a file's responses were sampled, and for which prompts."""
    if is_a_batch(samples):
        return _in_step(samples["step"])
    return f"{_moment(samples['step']).capitalize()}, on {samples['source']}"


def title_of_change(after: Mapping[str, Any]) -> str:
    return f"Before training \u2192 {_moment(after['step'])}, on {after['source']}"


def lines_of(run: RunView) -> list[Line]:
    """The lines of figures at the head of a run.

    A change is given only between figures from the same prompts and the same reward.
    """
    lines, latest = [], run.latest
    if latest:
        lines.append(Line(_in_step(latest["step"]), _figures([latest])))
    if run.before and run.after and run.is_paired and not run.has_two_scales:
        lines.append(Line(title_of_change(run.after), _figures([run.before, run.after])))
    else:
        held_out = (x for x in (run.before, run.after) if x and not is_a_batch(x))
        lines += (Line(title_of(samples), _figures([samples])) for samples in held_out)
    if found := run.evaluations:
        ends = [found[0], found[-1]] if found[1:] and not found[0]["step"] else found[-1:]
        title = " \u2192 ".join(_moment(row["step"]) for row in ends).capitalize()
        lines.append(Line(f"{title}, on the evaluation's prompts", _figures(ends, "eval/")))
    if "labels" in latest:
        lines.append(Line(f"The labels that step {latest['step']} had", _label_figures(latest)))
    return lines


def _label_figures(latest: Mapping[str, Any]) -> dict[str, str]:
    figures = {"labels": str(latest["labels"])}
    if "reward_accuracy" in latest:
        count = f" of {latest['reward_held_out']}" if "reward_held_out" in latest else ""
        figures["reward model's accuracy"] = f"{latest['reward_accuracy']:.0%}{count}"
    if "win_rate" in latest:
        figures["win rate"] = (
            f"{latest['win_rate']:.0%} of {min(latest['validation_queries'], 100)}"
        )
    return figures
