"""The files in which a run keeps some responses, for its report."""

import json
import statistics
from pathlib import Path
from typing import Any

from rlhf_ext._data import check_version, read_text, write_text
from rlhf_ext._errors import UserValueError

_FORMAT_VERSION = 2
KEPT_RESPONSES = 24
Response = dict[str, Any]


def write_samples(path: Path, responses: list[Response], **facts: object) -> None:
    """Saves the first few responses, the means over all, and `facts` on how they were sampled."""
    samples = {
        "format": _FORMAT_VERSION,
        **facts,
        "count": len(responses),
        "positive": statistics.fmean(r["score"] > 0 for r in responses),
        **{key: statistics.fmean(r[key] for r in responses) for key in ("score", "kl", "cut_off")},
        "responses": [r for r in responses if "tokens" in r][:KEPT_RESPONSES],
    }
    write_text(path, json.dumps(samples) + "\n")


def read_samples(path: Path) -> dict[str, Any] | None:
    """Reads a file that `write_samples` wrote. Returns None if there is none."""
    if not path.exists():
        return None
    try:
        samples = json.loads(read_text(path))
        version = samples["format"]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise UserValueError(f"{path} does not hold a run's samples") from error
    check_version(path, version, _FORMAT_VERSION)
    return samples
