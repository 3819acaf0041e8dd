"""Samples responses to prompts: from text to ids, through a `Generator`, and back."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from rlhf_ext import hf
from rlhf_ext._data import PromptLike
from rlhf_ext._errors import NotFiniteError
from rlhf_ext._lm.generation._completion import Completion, completion_of
from rlhf_ext._lm.generation._external import ExternalGenerator, Generate
from rlhf_ext._lm.generation._generator import ModelGenerator, stop_rule
from rlhf_ext._lm.generation._interface import Generator
from rlhf_ext._lm.models._episodes import Episodes, padded
from rlhf_ext._lm.models._model import LanguageModel
from rlhf_ext._lm.text._codec import TextCodec


@dataclass(frozen=True)
class Sample:
    """A batch of sampled responses."""

    prompts: list[PromptLike]  # With any text that an environment has added.
    prompt_ids: list[list[int]]
    prompts_cut: list[bool]
    generated: hf.Drawn
    completions: list[Completion]
    stops: list[str]  # "eos", "stop_token" or "length".

    @property
    def responses(self) -> list[str]:
        return [completion.text for completion in self.completions]

    @property
    def episodes(self) -> Episodes:
        prompts = padded(self.prompt_ids, self.generated.tokens.device, "left")
        return Episodes(*prompts, *self.generated[:3])


class Dialogues(hf.Turns, Protocol):
    """The other side of a batch's episodes, which answers the policy's replies."""

    def begin(self, prompt_ids: Sequence[list[int]]) -> None:
        """Takes what the policy reads before its first replies."""

    def completions(self, ids: list[list[int]]) -> list[Completion]:
        """Ends the episodes, whose tokens are `ids`."""


class Sampler:
    """Samples a policy's responses, with a critic's values if there is one."""

    def __init__(
        self,
        policy: LanguageModel,
        tokenizer: Any,
        critic: Callable[[Tensor], Tensor] | None = None,
        generate: Generate | None = None,
        top_p: float | None = None,
    ) -> None:
        self.text, self._seed = (
            TextCodec(policy.model, tokenizer, policy.config),
            policy.config.seed,
        )
        self._rule = stop_rule(self.text, policy.config)
        own = ModelGenerator(policy, self._rule, critic, top_p)
        self.generator: Generator = ExternalGenerator(generate, policy, critic) if generate else own

    def __call__(
        self,
        prompts: list[PromptLike],
        key: object,
        first: int = 0,
        dialogues: Dialogues | None = None,
    ) -> Sample:
        """Samples a response to each prompt.

        Row i's random numbers depend on the seed, `key` and `first + i` alone, so a batch gets the
        same responses however it is split over passes and processes.
        """
        rows, cuts = zip(*map(self.text.encode, prompts), strict=True)
        seeds = [f"{self._seed} {key} {first + i}" for i in range(len(rows))]
        if dialogues:
            dialogues.begin(rows)
        generated = self.generator(rows, seeds, dialogues)
        if not generated.logprobs.isfinite().all():
            raise NotFiniteError("the model's logits are not finite")

        lengths = generated.attended.sum(-1).tolist()
        ids = [row[:n] for row, n in zip(generated.tokens.tolist(), lengths, strict=True)]
        masks = generated.mask.tolist()
        has_eos = (not self.text.eos.isdisjoint(x) for x in map(itertools.compress, ids, masks))
        if not self._rule.eos and sum(has_eos) > len(ids) / 2:
            warnings.warn(
                "Most responses go on after EOS. If that is how they end, set stop_at_eos.",
                stacklevel=1,
            )
        stops = list(map(self._why_stopped, ids, generated.truncated.tolist()))
        if dialogues:
            completions = dialogues.completions(ids)
        else:
            completions = [
                completion_of(self.text, prompt, own, written[: len(own)])
                for prompt, own, written in zip(rows, ids, masks, strict=True)
            ]
        return Sample(prompts, [*rows], [*cuts], generated, completions, stops)

    def _why_stopped(self, response: list[int], truncated: bool) -> str:
        if truncated:
            return "length"
        return "eos" if response[-1] in self._rule.eos else "stop_token"
