"""Sampling from the two models of an evaluation, and measuring their responses."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._data import PromptLike
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm import Rewards, SampledText, TextSampler, load_causal_lm
from rlhf_ext._runs import Ranks
from rlhf_ext._settings import SamplingSettings
from rlhf_ext.feedback._evaluation._win_rate import ScoredQuery
from rlhf_ext.feedback._labelers import shown_order, shuffled_query
from rlhf_ext.feedback._labels import Query


class ModelPair:
    """The model under test, side 0, and the one that it is compared with, side 1."""

    def __init__(self, names: Sequence[str], settings: SamplingSettings, ranks: Ranks) -> None:
        loaded = [load_causal_lm(name, ranks.device) for name in names]
        self.models = [model for model, _ in loaded]
        self._samplers = [TextSampler(*both, settings, ranks) for both in loaded]
        self._seed, self.ranks, self.text = settings.seed, ranks, self._samplers[0].text
        # A KL needs both to read the same tokens.
        self.share_tokens = loaded[0][1].get_vocab() == loaded[1][1].get_vocab()

    def check(self, prompts: Sequence[PromptLike]) -> None:
        """Checks that both models can take the prompts."""
        for sampler in self._samplers:
            sampler.text.check(prompts)

    def sample(self, side: int, prompts: list[PromptLike], key: str) -> list[SampledText]:
        """Samples one side's response to each prompt. Those of side 0 have their KL to side 1."""
        reference = self._samplers[1].model if side == 0 and self.share_tokens else None
        return self._samplers[side].sample(prompts, f"{key} {side}", reference)

    def scores(
        self, reward: Rewards, prompts: list[PromptLike], sampled: list[SampledText]
    ) -> Tensor:
        """The reward's score of each response, computed over all ranks."""
        own, scores = self.ranks.share(range(len(prompts))), []
        with self.ranks.together():
            if own:
                completions = [sampled[i].completion for i in own]
                scores = reward([prompts[i] for i in own], completions).total.tolist()
        return torch.tensor(self.ranks.joined(scores), dtype=torch.float64)

    def measures(self, sampled: list[SampledText], scores: Tensor | None) -> dict[str, Any]:
        """The share of responses cut off, their mean length, and where known their KL and score."""
        measures = {
            "cut_off": statistics.fmean(one.cut_off for one in sampled),
            "words": statistics.fmean(len(one.text.split()) for one in sampled),
        }
        if self.share_tokens:
            measures["kl"] = statistics.fmean(one.kl for one in sampled)
        if scores is not None:
            if scores.isnan().all():
                raise UserValueError("the reward judged none of the responses")
            measures["score"] = scores.nanmean().item()
        return measures

    def resampled(
        self, twice: list[PromptLike], sampled: list[list[SampledText]], first: int = 0
    ) -> list[list[SampledText]]:
        """Each side's responses for the queries from `first` on, with bad ones drawn again."""
        suffix = f" {first}" if first else ""
        return [
            sampler.resampled(twice, sampled[side], f"evaluation {side}{suffix}")
            for side, sampler in enumerate(self._samplers)
        ]

    def queries(
        self, twice: list[PromptLike], sampled: list[list[SampledText]], first: int = 0
    ) -> list[Query]:
        """Makes a query for each prompt, with two responses from each side.

        `twice` lists each prompt two times in a row. The queries are numbered from `first`.
        """
        new, old = ([one.text for one in some] for some in sampled)
        parts = ((twice[i], new[i : i + 2], old[i : i + 2]) for i in range(0, len(twice), 2))
        return [shuffled_query(i, *part, 1, self._seed) for i, part in enumerate(parts, first)]

    def scored(
        self, queries: list[Query], sampled: list[list[SampledText]], scores: list[Tensor]
    ) -> list[ScoredQuery]:
        """Gives each of `queries` the ids and the scores of the responses that it was made from."""
        result = []
        for index, query in enumerate(queries):
            places = [(side, row) for side in (0, 1) for row in (2 * index, 2 * index + 1)]
            shown = [places[at] for at in shown_order(query.id, len(places), self._seed)]
            completions = [sampled[side][row].completion for side, row in shown]
            own = [scores[side][row].item() for side, row in shown]
            result.append(ScoredQuery(query, completions, own))
        return result
