"""Responses as text, sampled on all ranks."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlhf_ext import masked_kl
from rlhf_ext._data import PromptLike
from rlhf_ext._lm.generation._completion import Completion
from rlhf_ext._lm.generation._sampler import Sampler
from rlhf_ext._lm.models._model import LanguageModel
from rlhf_ext._runs import Ranks
from rlhf_ext._settings import SamplingSettings

_AT_ONCE = 64
_TRIES = 10


class SampledText(NamedTuple):
    """One sampled response, whether it was cut off, and its KL to the reference."""

    completion: Completion
    cut_off: bool
    kl: float  # 0 without a reference.

    @property
    def text(self) -> str:
        return self.completion.text


class TextSampler:
    """Samples a model's responses as text, sharing the work among the ranks."""

    def __init__(
        self, model: Any, tokenizer: Any, settings: SamplingSettings, ranks: Ranks
    ) -> None:
        self.model, self._ranks = LanguageModel(model, settings), ranks
        self._sampler = Sampler(self.model, tokenizer)
        self.text = self._sampler.text

    def sample(
        self, prompts: Sequence[PromptLike], key: str, reference: LanguageModel | None = None
    ) -> list[SampledText]:
        """Samples a response to each prompt. Every rank gets all of them.

        The same `key` gives the same responses.
        """
        rows = self._ranks.share(range(len(prompts)))
        sampled: list[SampledText] = []
        size = self.model.config.sampling_batch_size or _AT_ONCE
        with self._ranks.together():
            for start in range(0, len(rows), size):
                sample = self._sampler(
                    [prompts[i] for i in rows[start : start + size]], key, rows[start]
                )
                new, mask = sample.generated.logprobs, sample.generated.mask
                old = reference.logprobs(sample.episodes) if reference else new
                kl = masked_kl(new, old, mask, estimator="k1", reduction="none").sum(-1).tolist()
                cut_off = (stop == "length" for stop in sample.stops)
                sampled += map(SampledText, sample.completions, cut_off, kl)
        return self._ranks.joined(sampled)

    def texts(self, prompts: Sequence[PromptLike], key: str, resample: bool) -> list[str]:
        """Samples a response to each prompt, and returns the texts. See `resampled`."""
        sampled = self.sample(prompts, key)
        return [
            one.text for one in (self.resampled(prompts, sampled, key) if resample else sampled)
        ]

    def resampled(
        self, prompts: Sequence[PromptLike], first: Sequence[SampledText], key: str
    ) -> list[SampledText]:
        """Returns `first`, with the responses that are cut off or blank drawn again."""
        sampled = list(first)
        for attempt in range(1, _TRIES + 1):
            bad = [i for i, one in enumerate(sampled) if one.cut_off or not one.text.strip()]
            if not bad:
                break
            if attempt == _TRIES:
                warnings.warn(
                    f"Some responses are still cut off or blank after {_TRIES} tries.",
                    stacklevel=1,
                )
                break
            again = self.sample([prompts[i] for i in bad], f"{key} try {attempt}")
            for i, one in zip(bad, again, strict=True):
                sampled[i] = one
        return sampled
