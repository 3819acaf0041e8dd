"""The frontier: the best score that any policy can have at each KL from a given model."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._data import PromptLike
from rlhf_ext._lm import Rewards
from rlhf_ext.feedback._evaluation._pair import ModelPair

_OWN_SAMPLES = 8  # Of the model under test, for each prompt.
_BETAS = (8, 4, 2, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)  # In standard deviations of the score.


def frontier(
    pair: ModelPair, reward: Rewards, prompts: list[PromptLike], samples: int
) -> dict[str, Any] | None:
    """Estimates the score-KL frontier of the pair's second model, and places the first beside it.

    The first model is measured again on these few prompts, since scores differ much by prompt.
    """
    many, few = ([p for p in prompts for _ in range(n)] for n in (samples, _OWN_SAMPLES))
    pair.ranks.say(f"Sampling {len(many) + len(few)} more for the frontier.")
    scores = pair.scores(reward, many, pair.sample(1, many, "frontier")).view(len(prompts), samples)
    if scores.isnan().any():  # The best policy is not defined over responses with no score.
        return None
    own = pair.sample(0, few, "frontier")
    kl, spread = statistics.fmean(one.kl for one in own), scores.std().item() or 1
    points = [(beta * spread, *tilted(scores, beta * spread)) for beta in _BETAS]
    limit = reach(samples)
    return {
        "prompts": len(prompts),
        "samples": samples,
        "reach": limit,
        "points": [
            dict(zip(("beta", "kl", "score"), p, strict=True)) for p in points if p[1] <= limit
        ],
        "model": {"kl": kl, "score": pair.scores(reward, few, own).nanmean().item()},
        "best_score_at_its_kl": best_score_at(scores, kl),
    }


def tilted(scores: Tensor, beta: float) -> tuple[float, float]:
    """Estimates the KL and the score of the policy proportional to rho * exp(score / beta).

    `scores` is `[prompts, samples]`, of samples from rho. Each prompt is normalised by itself.
    """
    weights = (scores.double() / beta).softmax(-1)
    kl = torch.xlogy(weights, weights * scores.shape[-1]).sum(-1)
    return kl.mean().item(), (weights * scores).sum(-1).mean().item()


def reach(samples: int) -> float:
    """The largest KL up to which `samples` samples per prompt can estimate the frontier.

    The estimate's KL cannot pass ln(samples), and its score falls short well before that.
    """
    return max(math.log(samples) - 1, 0)


def best_score_at(scores: Tensor, kl: float) -> float | None:
    """Estimates the best possible score at `kl`. Returns None if the samples are too few."""
    if kl > reach(scores.shape[-1]):
        return None
    low, high = 1e-9, 1e9
    for _ in range(60):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if tilted(scores, middle)[0] > kl else (low, middle)
    return tilted(scores, high)[1]
