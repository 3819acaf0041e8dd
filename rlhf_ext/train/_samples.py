"""Responses kept for people to read: in a run's folder, and on the terminal."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from rlhf_ext.train._config import PPOConfig
from rlhf_ext.train._files import check_version, write_text
from rlhf_ext.train._rollout import Rollout
from rlhf_ext.train._tables import read_text

_FORMAT_VERSION = 1
_KEPT, _PRINTED = 24, 6
Response = dict[str, Any]


def _pieces(tokenizer: Any, ids: list[int]) -> list[str]:
    """What each token adds to the text. Decoded alone it might lose a space, or half a letter."""
    pieces, known = [], 0
    for count in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[:count], clean_up_tokenization_spaces=False)
        text = text if count == len(ids) else text.rstrip("\ufffd")
        pieces.append(text[known:])
        known = max(known, len(text))
    return pieces


def responses_of(rollout: Rollout, tokenizer: Any, config: PPOConfig) -> list[Response]:
    """The first few come with all that `gae` needs to find their advantages again."""
    responses = []
    for row, length in enumerate(rollout.mask.sum(-1).tolist()):
        cut_off = rollout.stops[row] == "length"
        response: Response = {
            "prompt": rollout.prompts[row],
            "response": rollout.responses[row],
            "score": rollout.scores[row].item(),
            # Before training it is rounding error, which would be shown as -0.0.
            "kl": round(rollout.kl[row].item(), 3) or 0.0,
            "cut_off": cut_off,
        }
        if row < _KEPT:
            bootstrapped = cut_off and config.cut_off == "bootstrap"
            first, *rest = _pieces(tokenizer, rollout.tokens[row, :length].tolist())
            lost_space = response["response"].startswith(" ") and not first.startswith(" ")
            response |= {
                "tokens": [" " * (lost_space and bool(first)) + first, *rest],
                "rewards": rollout.rewards[row, :length].tolist(),
                "values": rollout.values[row, :length].tolist(),
                "bootstrap_value": rollout._sample.final_values[row].item()
                if bootstrapped
                else None,
            }
        responses.append(response)
    return responses


def write(path: Path, responses: list[Response], source: str, step: int, config: PPOConfig) -> None:
    samples = {
        "format": _FORMAT_VERSION,
        "step": step,
        "source": source,
        "gamma": config.gamma,
        "lam": config.lam,
        "treatment": config.cut_off,
        "count": len(responses),
        "positive": statistics.fmean(r["score"] > 0 for r in responses),
        **{key: statistics.fmean(r[key] for r in responses) for key in ("score", "kl", "cut_off")},
        "responses": [r for r in responses if "tokens" in r][:_KEPT],
    }
    write_text(path, json.dumps(samples) + "\n")


def read(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        samples = json.loads(read_text(path))
        version = samples["format"]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} does not hold a run's samples") from error
    check_version(path, version, _FORMAT_VERSION)
    return samples


def show(before: dict[str, Any], after: dict[str, Any]) -> None:
    for old, new in zip(before["responses"][:_PRINTED], after["responses"], strict=False):
        print(f"\n{printable(old['prompt'])[-200:]} ...")
        for label, response in (("before", old), ("after", new)):
            text = printable(response["response"]) + " [cut off]" * response["cut_off"]
            print(f"  {label:<6} {response['score']:+5.1f}  {text}")

    print(f"\n{after['count']} responses to {after['source']}:")
    print("          positive   score     KL   cut off")
    for label, all_ in (("before", before), ("after", after)):
        figures = "{positive:9.0%} {score:+7.2f} {kl:6.2f} {cut_off:9.0%}".format(**all_)
        print(f"  {label:<6} {figures}")


def printable(text: str) -> str:
    """On one line, with nothing that the terminal cannot show or would take for a command."""
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text.strip())
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)
