"""Samples responses to prompts: from text to ids, through a `Generator`, and back."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rlhf_ext._errors import NotFiniteError
from rlhf_ext._lm.generation._generator import ModelGenerator
from rlhf_ext._lm.generation._interface import Generator
from rlhf_ext._lm.generation._stopping import StopRule
from rlhf_ext._lm.models._episodes import Episodes, padded
from rlhf_ext._lm.models._model import LanguageModel
from rlhf_ext._lm.text._codec import TextCodec


@dataclass(frozen=True)
class Sample:
    """A batch of sampled responses. Its tensors are as in `Generated`."""

    episodes: Episodes
    responses: list[str]
    stops: list[str]  # "eos", "stop_token" or "length".
    prompts_cut: int
    logprobs: Tensor
    values: Tensor
    truncated: Tensor
    final_values: Tensor


class Sampler:
    """Samples a policy's responses, with a critic's values if there is one."""

    def __init__(
        self,
        policy: LanguageModel,
        tokenizer: Any,
        critic: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.text, self._seed = (
            TextCodec(policy.model, tokenizer, policy.config),
            policy.config.seed,
        )
        self._rule = StopRule(self.text, policy.config)
        self.generator: Generator = ModelGenerator(policy, self._rule, critic)

    def __call__(self, prompts: list[str], key: object, first: int = 0) -> Sample:
        """Samples a response to each prompt.

        Row i's random numbers depend on the seed, `key` and `first + i` alone, so a batch gets the
        same responses however it is split over passes and processes.
        """
        rows, cuts = zip(*map(self.text.encode, prompts), strict=True)
        seeds = [f"{self._seed} {key} {first + i}" for i in range(len(rows))]
        tokens, mask, logprobs, values, truncated, final_values = self.generator(rows, seeds)
        if not logprobs.isfinite().all():
            raise NotFiniteError("the model's logits are not finite")

        ids = [row[:n] for row, n in zip(tokens.tolist(), mask.sum(-1).tolist(), strict=True)]
        if not self._rule.eos and sum(not self.text.eos.isdisjoint(x) for x in ids) > len(ids) / 2:
            warnings.warn(
                "Most responses go on after EOS. If that is how they end, set stop_at_eos.",
                stacklevel=1,
            )
        episodes = Episodes(*padded(rows, tokens.device, "left"), tokens, mask)
        texts = self.text.continuations(rows, ids)
        stops = list(map(self._rule.reason, ids, truncated.tolist()))
        return Sample(episodes, texts, stops, sum(cuts), logprobs, values, truncated, final_values)
