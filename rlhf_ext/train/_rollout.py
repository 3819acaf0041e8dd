"""A batch of experience, and the metrics that describe it."""

import functools
import math
import warnings
from dataclasses import dataclass

from torch import Tensor

from rlhf_ext import masked_reduce
from rlhf_ext._lm import Sample
from rlhf_ext._runs import Ranks
from rlhf_ext.train._config import PPOConfig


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
    _adam_steps: int  # Those that the policy had taken when it was sampled.

    @property
    def final_values(self) -> Tensor:
        """The critic's value after the last token. It is valid where `stops` is "length"."""
        return self._sample.final_values


def describe(
    rollout: Rollout, config: PPOConfig, ranks: Ranks
) -> tuple[int, int, dict[str, float]]:
    """Returns the numbers of episodes and tokens over all ranks, and the batch's metrics.

    Warns if the paper's critic paid cut-off responses nothing like what they are worth.
    """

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

    metrics = {key: value / episodes for key, value in sums.items()}
    metrics["entropy"] = sums["entropy"] / tokens
    if config.advantage != "gae":
        groups = rollout.scores.view(-1, config.samples_per_prompt)
        tied = (groups == groups[:, :1]).all(-1).sum().item() * config.samples_per_prompt
        return episodes, tokens, metrics | ranks.sums(tied_groups=tied / episodes)

    mean, variance = (functools.partial(f, rollout.mask, ranks) for f in (mean_of, variance_of))
    unexplained, whole = variance(rollout.returns - rollout.values), variance(rollout.returns)
    metrics["explained_variance"] = 1 - unexplained / whole if whole else 0.0
    metrics |= {"mean_value": mean(rollout.values), "mean_return": mean(rollout.returns)}
    exposed = config.cut_off == "bootstrap" and config.critic == "paper" and metrics["cut_off"]
    if exposed and is_far_off(rollout.values, rollout.returns, rollout.mask, ranks):
        warnings.warn(  # With no figures in it, Python shows it only once.
            "The critic is far off: compare the metrics mean_value and mean_return. Cut-off "
            "responses are paid its value, so the policy will learn to change their length. Use "
            'critic="ridge", a lower learning_rate or cut_off="score".',
            stacklevel=3,
        )
    return episodes, tokens, metrics


def mean_of(mask: Tensor, ranks: Ranks, x: Tensor) -> float:
    """The mean of `x` over the tokens of all ranks."""
    sums = ranks.sums(x=masked_reduce(x, mask, reduction="sum").item(), count=mask.sum().item())
    return sums["x"] / sums["count"]


def variance_of(mask: Tensor, ranks: Ranks, x: Tensor) -> float:
    return mean_of(mask, ranks, (x - mean_of(mask, ranks, x)).square())


def is_far_off(values: Tensor, returns: Tensor, mask: Tensor, ranks: Ranks) -> bool:
    """Whether the critic's mean misses by more than noise, and enough to make the length matter."""
    episodes, level = ranks.sums(count=len(mask))["count"], mean_of(mask, ranks, returns)
    noise = math.sqrt(variance_of(mask, ranks, returns)) * max(0.5, 3 / math.sqrt(episodes))
    return abs(level - mean_of(mask, ranks, values)) > max(noise, abs(level) / 4)
