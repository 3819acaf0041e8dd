"""The files in which a run keeps some responses, for its report."""

import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlhf_ext._data import check_version, read_json, write_text
from rlhf_ext._errors import UserValueError

_FORMAT_VERSION = 3
KEPT_RESPONSES = 24
Response = dict[str, Any]


def write_samples(path: Path, responses: list[Response], /, **facts: object) -> None:
    """Saves the first few responses, the means over all, and `facts` on how they were sampled."""
    shown = [row for row, r in enumerate(responses) if "tokens" in r][:KEPT_RESPONSES]
    samples = {
        **facts,
        "format": _FORMAT_VERSION,
        "count": len(responses),
        **_means(responses),
        "responses": [responses[row] for row in shown],
    }
    if "reward_round" in facts:  # A later reward model will score them all again.
        samples["others"] = [r for row, r in enumerate(responses) if row not in shown]
    write_text(path, json.dumps(samples, default=str) + "\n")


def _means(responses: list[Response]) -> dict[str, float]:
    """The means of the figures that the responses have. The divergence's is over their tokens."""
    keys = (key for key in ("score", "kl", "cut_off") if key in responses[0])
    means: dict[str, float] = {key: statistics.fmean(r[key] for r in responses) for key in keys}
    if "score" in means:
        means["positive"] = statistics.fmean(r["score"] > 0 for r in responses)
    if "divergence" in responses[0]:
        total, tokens = (sum(r[key] for r in responses) for key in ("divergence", "length"))
        means["divergence"] = total / tokens
    return means


def read_samples(path: Path) -> dict[str, Any] | None:
    """Reads a file that `write_samples` wrote. Returns None if there is none."""
    if not path.exists():
        return None
    if "format" not in (samples := read_json(path)):
        raise UserValueError(f"{path} does not hold a run's samples")
    check_version(path, samples["format"], _FORMAT_VERSION)
    return samples


def first_to_each_prompt(samples: dict[str, Any]) -> dict[str, Response]:
    """A file's first response to each of its prompts, by the prompt's text."""
    first: dict[str, Response] = {}
    for response in samples["responses"]:
        first.setdefault(response["prompt"], response)
    return first


def score_again(
    path: Path, score: Callable[[list[str], list[str]], Sequence[float]], reward_round: int
) -> None:
    """Replaces a file's scores by those of another reward model, if it holds all its responses."""
    samples = read_samples(path)
    if not samples or samples.get("reward_round") == reward_round:
        return
    responses = samples["responses"] + samples.get("others", [])
    if len(responses) == samples["count"]:
        scores = score([r["prompt"] for r in responses], [r["response"] for r in responses])
        scored = [r | {"score": new} for r, new in zip(responses, scores, strict=True)]
        write_samples(path, scored, **samples | {"reward_round": reward_round})
