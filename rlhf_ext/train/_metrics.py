"""The metrics that describe a batch, over all ranks."""

import collections
import math
import statistics
from collections.abc import Iterable, Mapping

from torch import Tensor

from rlhf_ext import masked_reduce
from rlhf_ext._runs import Ranks
from rlhf_ext.train._rollout import Rollout


def means_of(rows: Iterable[Mapping[str, float]], ranks: Ranks) -> dict[str, float]:
    """Each key's mean over the rows of all ranks that have a number for it."""
    columns = collections.defaultdict[str, list[float]](list)
    for row in ranks.joined(rows):
        for key, value in row.items():
            columns[key] += [value] * (not math.isnan(value))
    return {key: statistics.fmean(values) for key, values in columns.items() if values}


def describe(rollout: Rollout, ranks: Ranks) -> dict[str, float]:
    """Means over the responses, and the entropy a token."""
    lengths = rollout._attended.sum(-1).tolist()
    numbers = zip(rollout.scores.tolist(), rollout.kl.tolist(), lengths, strict=True)
    facts = zip(rollout.stops, rollout._prompts_cut, rollout._parts, strict=True)
    rows = (
        {"score": score, "kl": kl, "response_tokens": length, "stopped_eos": stop == "eos"}
        | {"stopped_token": stop == "stop_token", "cut_off": stop == "length", "prompts_cut": cut}
        | {f"reward/{name}": part for name, part in parts.items()}
        for (score, kl, length), (stop, cut, parts) in zip(numbers, facts, strict=True)
    )
    entropy = -mean_of(rollout.mask, ranks, rollout.logprobs)
    metrics = means_of(rows, ranks) | {"entropy": entropy} | means_of(rollout._counts, ranks)
    if (failed := metrics.pop("failed_calls", None)) is not None:
        metrics["tool_failures"] = failed / (metrics["tool_calls"] or 1)
    return metrics


def mean_of(mask: Tensor, ranks: Ranks, x: Tensor) -> float:
    """The mean of `x` over the tokens of all ranks, or 0 if there are none."""
    sums = ranks.sums(x=masked_reduce(x, mask, reduction="sum").item(), count=mask.sum().item())
    return sums["x"] / max(sums["count"], 1)


def variance_of(mask: Tensor, ranks: Ranks, x: Tensor) -> float:
    return mean_of(mask, ranks, (x - mean_of(mask, ranks, x)).square())
