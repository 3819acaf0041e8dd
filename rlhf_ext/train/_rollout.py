"""A batch of experience, and the metrics that describe it."""

from dataclasses import dataclass

from torch import Tensor

from rlhf_ext import masked_reduce
from rlhf_ext._lm import Sample
from rlhf_ext._runs import Ranks


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """A batch of episodes. Tensors are `[batch]`, or `[batch, tokens]` and valid under `mask`."""

    prompts: list[str]
    responses: list[str]
    stops: list[str]  # Why each response stopped: "eos", "stop_token" or "length".
    scores: Tensor  # As the reward gave them, however cut-off responses are treated.
    kl: Tensor  # Each response's summed log-ratio to the reference.
    tokens: Tensor
    mask: Tensor
    logprobs: Tensor
    values: Tensor
    rewards: Tensor  # As GAE got them.
    advantages: Tensor  # Before whitening.
    returns: Tensor
    _sample: Sample

    @property
    def final_values(self) -> Tensor:
        """The critic's value after the last token. It is valid where `stops` is "length"."""
        return self._sample.final_values


def describe(rollout: Rollout, ranks: Ranks) -> tuple[int, int, dict[str, float]]:
    """Returns the numbers of episodes and tokens over all ranks, and the batch's metrics."""

    def total(x: Tensor) -> float:
        return masked_reduce(x, rollout.mask, reduction="sum").item()

    sums = ranks.sums(
        episodes=len(rollout.stops),
        score=rollout.scores.sum().item(),
        kl=rollout.kl.sum().item(),
        response_tokens=rollout.mask.sum().item(),
        stopped_eos=rollout.stops.count("eos"),
        stopped_token=rollout.stops.count("stop_token"),
        cut_off=rollout.stops.count("length"),
        prompts_cut=rollout._sample.prompts_cut,
        entropy=-total(rollout.logprobs),
    )
    episodes, tokens = int(sums.pop("episodes")), int(sums["response_tokens"])

    def variance(x: Tensor) -> float:
        mean = ranks.sums(x=total(x))["x"] / tokens
        return ranks.sums(x=total((x - mean).square()))["x"] / tokens

    unexplained, whole = variance(rollout.returns - rollout.values), variance(rollout.returns)
    metrics = {key: value / episodes for key, value in sums.items()}
    metrics["entropy"] = sums["entropy"] / tokens
    metrics["explained_variance"] = 1 - unexplained / whole if whole else 0.0
    return episodes, tokens, metrics
