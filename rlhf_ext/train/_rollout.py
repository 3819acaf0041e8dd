"""A batch of experience, and the metrics that describe it."""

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

    @property
    def final_values(self) -> Tensor:
        """The critic's value after the last token. It is valid where `stops` is "length"."""
        return self._sample.final_values


def describe(
    rollout: Rollout, config: PPOConfig, ranks: Ranks
) -> tuple[int, int, dict[str, float]]:
    """Returns the numbers of episodes and tokens over all ranks, and the batch's metrics.

    Warns if cut-off responses were paid nothing like what they are worth.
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

    def mean(x: Tensor) -> float:
        return ranks.sums(x=total(x))["x"] / tokens

    def variance(x: Tensor) -> float:
        return mean((x - mean(x)).square())

    metrics = {key: value / episodes for key, value in sums.items()}
    metrics["entropy"] = sums["entropy"] / tokens
    if config.advantage != "gae":
        groups = rollout.scores.view(-1, config.samples_per_prompt)
        tied = (groups == groups[:, :1]).all(-1).sum().item() * config.samples_per_prompt
        return episodes, tokens, metrics | ranks.sums(tied_groups=tied / episodes)

    unexplained, whole = variance(rollout.returns - rollout.values), variance(rollout.returns)
    metrics["explained_variance"] = 1 - unexplained / whole if whole else 0.0
    metrics |= {"mean_value": mean(rollout.values), "mean_return": mean(rollout.returns)}
    if config.cut_off == "bootstrap":
        _check_bootstrap(metrics, math.sqrt(whole), episodes)
    return episodes, tokens, metrics


def _check_bootstrap(metrics: dict[str, float], spread: float, episodes: int) -> None:
    # More than the batch's noise explains, and enough to make the length matter.
    noise = spread * max(0.5, 3 / math.sqrt(episodes))
    gap = abs(metrics["mean_return"] - metrics["mean_value"])
    if metrics["cut_off"] == 1:
        warnings.warn(
            'No response in this batch ended, so with cut_off="bootstrap" none was paid its '
            'score. Set stop_strings, raise max_response_tokens or use cut_off="score".',
            stacklevel=4,
        )
    elif metrics["cut_off"] and gap > max(noise, abs(metrics["mean_return"]) / 4):
        warnings.warn(  # With no figures in it, Python shows it only once.
            "The critic is far off: compare the metrics mean_value and mean_return. Cut-off "
            "responses are paid its value, so the policy will learn to change their length. Use "
            'critic="ridge", a lower learning_rate or cut_off="score".',
            stacklevel=4,
        )
