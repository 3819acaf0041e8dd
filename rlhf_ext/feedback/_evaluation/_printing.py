"""An evaluation's summary, for the terminal."""

from typing import Any

from rlhf_ext._data import unsigned_zeros

_COLUMNS = {
    "score": ("score", "+.2f"),
    "kl": ("KL", ".2f"),
    "cut_off": ("cut off", ".0%"),
    "words": ("words", ".1f"),
    "rouge1": ("ROUGE-1", ".1f"),
    "rouge2": ("ROUGE-2", ".1f"),
    "rougeL": ("ROUGE-L", ".1f"),
    "rougeLsum": ("-Lsum", ".1f"),
    "rouge_mean": ("mean", ".1f"),
}


def _table(rows: dict[str, dict[str, Any]], columns: dict[str, tuple[str, str]]) -> list[str]:
    shown = {key: column for key, column in columns.items() if any(key in r for r in rows.values())}
    lines = [" " * 9 + "".join(f"{heading:>10}" for heading, _ in shown.values())]
    for name, row in rows.items():
        cells = (
            "" if row.get(key) is None else unsigned_zeros(format(row[key], form))
            for key, (_, form) in shown.items()
        )
        lines.append(f"{name:<9}" + "".join(f"{cell:>10}" for cell in cells))
    return lines


def printed(summary: dict[str, Any]) -> str:
    """Formats an evaluation's summary as text."""
    rows = {name: row for name, row in summary.items() if name in ("model", "against", "lead_3")}
    lines = ["", *(f"{side}: {summary[side]['name']}" for side in ("model", "against"))]
    lines += [f"scored by: {summary['reward']}"] if "reward" in summary else []
    lines += ["{samples} responses of each, to {prompts} prompts:".format(**summary)]
    lines += _table(rows, _COLUMNS)
    if "kl" not in summary["model"]:
        lines += ["There is no KL, as the models' tokenizers differ."]
    if "lead_3" in rows:
        copied = {name: row["copied"] for name, row in rows.items()}
        lines += [
            "",
            "Copied from the source:",
            *_table(copied, {n: (n, ".0%") for n in copied["model"]}),
        ]
    if frontier := summary.get("frontier"):
        lines += [
            "",
            "The best possible, from {samples} samples each for {prompts} prompts:".format(
                **frontier
            ),
        ]
        points = {f"beta {point['beta']:.2g}": point for point in frontier["points"]}
        lines += _table(points | {"model": frontier["model"]}, _COLUMNS)
        best = frontier["best_score_at_its_kl"]
        lines += [
            f"The model's KL is past {frontier['reach']:.1f}, up to which the estimate holds."
            if best is None
            else unsigned_zeros(f"At the model's KL the best possible score is about {best:+.2f}.")
        ]
    if (wins := summary.get("win_rate")) and wins["queries"]:
        figures = "{rate:.1%} (95% interval {low:.1%} to {high:.1%}) of {queries} queries".format(
            **wins
        )
        lines += [
            "",
            f"The model wins {figures}.",
            f"Were the longest always picked, it would win {wins['rate_by_length']:.1%}.",
            f"Kind of labeler: {', '.join(wins['kinds'])}.",
        ]
    if wins and wins["unjudged"]:
        lines += [f"Left out, as the reward did not judge both models: {wins['unjudged']} queries."]
    return "\n".join(lines)
