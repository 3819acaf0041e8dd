"""Evaluation during a run, which leaves the run's own sampling as it would have been."""

import contextlib
import copy
import dataclasses
import random
from collections.abc import Iterator, Sequence

import numpy
import torch

from rlhf_ext import _lm, _runs
from rlhf_ext._data import PromptLike
from rlhf_ext.train._episodes import EpisodeSampler
from rlhf_ext.train._metrics import means_of
from rlhf_ext.train._models import Models

_GREEDY = 1e-30  # At this temperature the likeliest token has all the probability.


@contextlib.contextmanager
def _own_randomness(device: torch.device) -> Iterator[None]:
    """Restores the global generators afterwards, as a reward or `generate` may draw from them."""
    states = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def sampler_at(
    temperature: float, policy: _lm.LanguageModel, usual: EpisodeSampler
) -> EpisodeSampler:
    """Our own sampler of `policy`, at another temperature. At 0 it is greedy."""
    other = copy.copy(policy)
    other.config = dataclasses.replace(policy.config, temperature=max(temperature, _GREEDY))
    replies = _lm.Sampler(other, usual.text.tokenizer, top_p=usual.config.top_p)
    return EpisodeSampler(replies, usual.agent, usual.config)


def evaluation(
    prompts: Sequence[PromptLike],
    sampler: EpisodeSampler,
    rewards: _lm.Rewards,
    models: Models,
    ranks: _runs.Ranks,
) -> dict[str, float]:
    """The mean scores of one response to each prompt, and the mean divergence from any teacher."""
    size, divergence, tokens = models.config.batch_size, 0.0, 0
    own, rows = ranks.share(range(len(prompts))), list[dict[str, float]]()
    with ranks.together(), _own_randomness(ranks.device):
        for start in range(0, len(own), size):
            some = [prompts[i] for i in own[start : start + size]]
            sample = sampler(some, "evaluation", own[start])
            scores = rewards(sample.prompts, sample.completions)
            if models.teacher:
                divergence += models.divergences(sample.episodes).sum().item()
                tokens += int(sample.generated.mask.sum())
            rows += (
                part | ({"score": x} if rewards.count else {})
                for part, x in zip(scores.by_row(), scores.total.tolist(), strict=True)
            )
    means = means_of(rows, ranks)
    if models.teacher:
        sums = ranks.sums(divergence=divergence, tokens=tokens)
        means["divergence"] = sums["divergence"] / max(sums["tokens"], 1)
    return {f"eval/{name}": mean for name, mean in means.items()}
