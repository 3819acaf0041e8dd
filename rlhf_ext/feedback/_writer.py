"""Responses as text, sampled on all ranks."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from rlhf_ext import masked_kl
from rlhf_ext.train._policy import Policy
from rlhf_ext.train._ranks import Ranks
from rlhf_ext.train._sampling import Sampler

_AT_ONCE = 64
_TRIES = 10


class Written(NamedTuple):
    text: str
    cut_off: bool
    kl: float  # 0 without a reference.


class Writer:
    def __init__(self, sampler: Sampler, ranks: Ranks) -> None:
        self._sampler, self._ranks = sampler, ranks

    def write(
        self, prompts: Sequence[str], key: str, reference: Policy | None = None
    ) -> list[Written]:
        """Every rank gets all the responses. The same `key` gives the same ones."""
        rows = self._ranks.share(range(len(prompts)))
        written: list[Written] = []
        size = self._sampler.policy.config.sampling_batch_size or _AT_ONCE
        with self._ranks.together():
            for start in range(0, len(rows), size):
                sample = self._sampler(
                    [prompts[i] for i in rows[start : start + size]], key, rows[start]
                )
                old = reference.logprobs(sample.episodes) if reference else sample.logprobs
                kl = masked_kl(
                    sample.logprobs, old, sample.episodes.mask, estimator="k1", reduction="none"
                )
                written += map(
                    Written, sample.responses, sample.truncated.tolist(), kl.sum(-1).tolist()
                )
        return self._ranks.joined(written)

    def texts(self, prompts: Sequence[str], key: str, resample: bool) -> list[str]:
        return self.mended(prompts, self.write(prompts, key), key, resample)

    def mended(
        self, prompts: Sequence[str], first: Sequence[Written], key: str, resample: bool
    ) -> list[str]:
        """With `resample`, a response that is cut off or blank is drawn again."""
        written = list(first)
        for attempt in range(1, _TRIES + 1 if resample else 0):
            bad = [i for i, one in enumerate(written) if one.cut_off or not one.text.strip()]
            if not bad:
                break
            if attempt == _TRIES:
                warnings.warn(
                    f"Some responses are still cut off or blank after {_TRIES} tries.",
                    stacklevel=1,
                )
                break
            again = self.write([prompts[i] for i in bad], f"{key} try {attempt}")
            for i, one in zip(bad, again, strict=True):
                written[i] = one
        return [one.text for one in written]
