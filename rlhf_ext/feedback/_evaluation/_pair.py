"""Sampling from the two models of an evaluation, and measuring their responses."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._errors import UserValueError
from rlhf_ext._lm import Rewards, SampledText, TextSampler, load_causal_lm
from rlhf_ext._runs import Ranks
from rlhf_ext._settings import SamplingSettings
from rlhf_ext.feedback._labelers import shuffled_query
from rlhf_ext.feedback._labels import Answer, Query, agreement, interval, wins


class ModelPair:
    """The model under test, side 0, and the one that it is compared with, side 1."""

    def __init__(self, names: Sequence[str], settings: SamplingSettings, ranks: Ranks) -> None:
        loaded = [load_causal_lm(name, ranks.device) for name in names]
        self.models = [model for model, _ in loaded]
        self._samplers = [TextSampler(*both, settings, ranks) for both in loaded]
        self._seed, self.ranks, self.text = settings.seed, ranks, self._samplers[0].text
        # A KL needs both to read the same tokens.
        self.share_tokens = loaded[0][1].get_vocab() == loaded[1][1].get_vocab()

    def check(self, prompts: Sequence[str]) -> None:
        """Checks that both models can take the prompts."""
        for sampler in self._samplers:
            sampler.text.check(prompts)

    def sample(self, side: int, prompts: list[str], key: str) -> list[SampledText]:
        """Samples one side's response to each prompt. Those of side 0 have their KL to side 1."""
        reference = self._samplers[1].model if side == 0 and self.share_tokens else None
        return self._samplers[side].sample(prompts, f"{key} {side}", reference)

    def scores(self, reward: Rewards, prompts: list[str], sampled: list[SampledText]) -> Tensor:
        """The reward's score of each response, computed over all ranks."""
        own, scores = self.ranks.share(range(len(prompts))), []
        with self.ranks.together():
            if own:
                texts, ids = [sampled[i].text for i in own], [sampled[i].ids for i in own]
                scores = reward([prompts[i] for i in own], texts, ids).total.tolist()
        return torch.tensor(self.ranks.joined(scores), dtype=torch.float64)

    def measures(
        self, prompts: list[str], sampled: list[SampledText], reward: Rewards | None
    ) -> dict[str, Any]:
        """The share of responses cut off, their mean length, and where known their KL and score."""
        measures = {
            "cut_off": statistics.fmean(one.cut_off for one in sampled),
            "words": statistics.fmean(len(one.text.split()) for one in sampled),
        }
        if self.share_tokens:
            measures["kl"] = statistics.fmean(one.kl for one in sampled)
        if reward:
            if (scores := self.scores(reward, prompts, sampled)).isnan().all():
                raise UserValueError("the reward judged none of the responses")
            measures["score"] = scores.nanmean().item()
        return measures

    def queries(
        self, twice: list[str], sampled: list[list[SampledText]], resample: bool, first: int = 0
    ) -> list[Query]:
        """Makes a query for each prompt, with two responses from each side.

        `twice` lists each prompt two times in a row. The queries are numbered from `first`.
        """
        new, old = (
            sampler.resampled(
                twice, some, f"evaluation {side}" + f" {first}" * bool(first), resample
            )
            for side, (sampler, some) in enumerate(zip(self._samplers, sampled, strict=True))
        )
        parts = ((twice[i], new[i : i + 2], old[i : i + 2]) for i in range(0, len(twice), 2))
        return [shuffled_query(i, *part, 1, self._seed) for i, part in enumerate(parts, first)]


def _longest(query: Query) -> int:
    return query.responses.index(max(query.responses, key=len))


def win_rate(answers: Sequence[Answer], labeler: str) -> dict[str, Any]:
    """How often side 0 won, with a 95% interval, and who judged it."""
    outcomes = wins(answers)
    figures = interval(outcomes) if outcomes else (None, None, None)
    by_length = wins(dataclasses.replace(a, best=_longest(a.query)) for a in answers)
    return {
        **dict(zip(("rate", "low", "high"), figures, strict=True)),
        "rate_by_length": interval(by_length)[0] if by_length else None,
        "queries": len(outcomes),
        "labeler": labeler,
        "kinds": sorted({answer.kind for answer in answers}),
        "agreement": agreement(answers)[0],
    }
