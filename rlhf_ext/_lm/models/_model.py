"""Runs a causal language model for the log-probs and hidden states of responses."""

import copy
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

    def running(self, model: Any) -> "LanguageModel":
        """Wraps `model`, a copy of this one's."""
        other = copy.copy(self)
        other.model = model
        return other

    def forward(
        self, episodes: Episodes, with_entropy: bool = False, with_ends: bool = False
    ) -> PolicyOutput:
        """Runs one micro-batch, with gradients if they are on."""
        tokens = torch.cat([episodes.prompt_tokens, episodes.tokens], -1)
        seen = torch.cat([episodes.prompt_mask, episodes.attended], -1)
        scored = torch.cat([torch.zeros_like(episodes.prompt_mask), episodes.mask], -1)
        batch, config = hf.Batch(tokens, seen, scored, with_ends), self.config
        wanted = {"with_entropy": with_entropy, "with_hidden": True, "for_trainer": True}
        with running(self.model, config.bf16, config.gradient_checkpointing):
            found = hf.token_outputs(hf.Model(self.model), batch, config.temperature, **wanted)
        spread = functools.partial(batch.spread, start=episodes.prompt_tokens.shape[1])
        entropy = spread(found.entropy) if with_entropy else None
        final_hidden = batch.spread_ends(found.hidden)
        return PolicyOutput(spread(found.logprobs), spread(found.hidden), entropy, final_hidden)

    @torch.no_grad()
    def logprobs(self, episodes: Episodes) -> Tensor:
        """Computes the log-probs of the responses' tokens in micro-batches, with no gradient."""
        result = torch.zeros_like(episodes.mask, dtype=torch.float32)
        for at, some in episodes.split(self.config.micro_batch_size):
            result[at] = self.forward(some).logprobs.float()
        return result
