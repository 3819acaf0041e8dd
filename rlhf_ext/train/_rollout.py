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
    values: Tensor  # 0 without a critic.
    rewards: Tensor  # As GAE got them.
    advantages: Tensor  # Before whitening.
    returns: Tensor
    _sample: Sample
    _ref_logprobs: Tensor
    _group: int  # The number of responses to each prompt.
    _adam_steps: int  # Those that the policy had taken when it was sampled.

    @property
    def final_values(self) -> Tensor:
        """The critic's value after the last token. It is valid where `stops` is "length"."""
        return self._sample.final_values


def describe(rollout: Rollout, ranks: Ranks) -> tuple[int, int, dict[str, float]]:
    """Returns the numbers of episodes and tokens over all ranks, and the batch's metrics."""
    sums = ranks.sums(
        episodes=len(rollout.stops),
        score=rollout.scores.sum().item(),
        kl=rollout.kl.sum().item(),
        response_tokens=rollout.mask.sum().item(),
        stopped_eos=rollout.stops.count("eos"),
        stopped_token=rollout.stops.count("stop_token"),
        cut_off=rollout.stops.count("length"),
        prompts_cut=rollout._sample.prompts_cut,
        entropy=-masked_reduce(rollout.logprobs, rollout.mask, reduction="sum").item(),
    )
    episodes, tokens = int(sums.pop("episodes")), int(sums["response_tokens"])

    metrics = {key: value / episodes for key, value in sums.items()}
    metrics["entropy"] = sums["entropy"] / tokens
    return episodes, tokens, metrics


def mean_of(mask: Tensor, ranks: Ranks, x: Tensor) -> float:
    """The mean of `x` over the tokens of all ranks."""
    sums = ranks.sums(x=masked_reduce(x, mask, reduction="sum").item(), count=mask.sum().item())
    return sums["x"] / sums["count"]


def variance_of(mask: Tensor, ranks: Ranks, x: Tensor) -> float:
    return mean_of(mask, ranks, (x - mean_of(mask, ranks, x)).square())
