"""Runs a causal language model for the log-probs and hidden states of responses."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext import hf
from rlhf_ext._errors import UserTypeError
from rlhf_ext._lm.models._episodes import Episodes
from rlhf_ext._lm.models._running import layers_of, running
from rlhf_ext._settings import SamplingSettings


class PolicyOutput(NamedTuple):
    """A language model's outputs for each token of some responses."""

    logprobs: Tensor
    hidden: Tensor  # The output layer's input, at the position before the token.
    entropy: Tensor | None
    final_hidden: Tensor  # `[B, H]`, after each row's last token. Zeros unless it is asked for.
    divergence: Tensor | None  # From a teacher.


def width_of(model: Any) -> int:
    """The width of the output layer's input, which a critic or a score head reads."""
    return hf.path_with_a_head(hf.Model(model)).width or 0


class LanguageModel:
    """A causal language model of transformers, with the settings that it is run under."""

    def __init__(self, model: Any, config: SamplingSettings) -> None:
        if not hasattr(model, "generation_config"):
            raise UserTypeError(f"model must be a loaded causal LM, got {type(model).__name__}")
        self.model, self.config, self.width = model.eval(), config, width_of(model)
        if config.gradient_checkpointing:
            layers_of(model)

    def forward(
        self,
        episodes: Episodes,
        with_entropy: bool = False,
        with_ends: bool = False,
        teacher: hf.TeacherOutputs | None = None,
    ) -> PolicyOutput:
        """Runs one micro-batch, with gradients if they are on."""
        batch, config = episodes.batch(with_ends), self.config
        wanted: dict[str, Any] = {"with_entropy": with_entropy, "with_hidden": True}
        wanted |= {"teacher": teacher, "for_trainer": True}
        with running(self.model, config.bf16, config.gradient_checkpointing):
            found = hf.token_outputs(hf.Model(self.model), batch, config.temperature, **wanted)
        spread = functools.partial(batch.spread, start=episodes.prompt_tokens.shape[1])
        return PolicyOutput(
            logprobs=spread(found.logprobs),
            hidden=spread(found.hidden),
            entropy=spread(found.entropy) if with_entropy else None,
            final_hidden=batch.spread_ends(found.hidden),
            divergence=spread(found.divergence.float()) if teacher else None,
        )

    def divergence(self, episodes: Episodes, teacher: hf.TeacherOutputs) -> Tensor:
        """`forward` for the divergence alone."""
        batch = episodes.batch()
        with running(self.model, self.config.bf16, self.config.gradient_checkpointing):
            found = teacher.of_student(hf.Model(self.model), batch)
        return batch.spread(found, episodes.prompt_tokens.shape[1])

    @torch.no_grad()
    def logprobs(self, episodes: Episodes) -> Tensor:
        """Computes the log-probs of the responses' tokens in micro-batches, with no gradient."""
        result = torch.zeros_like(episodes.mask, dtype=torch.float32)
        for at, some in episodes.split(self.config.micro_batch_size):
            result[at] = self.forward(some).logprobs.float()
        return result
