"""Runs a causal language model for the log-probs and hidden states of responses."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext import hf
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext._lm.models._episodes import Episodes
from rlhf_ext._lm.models._running import layers_of, running
from rlhf_ext._settings import SamplingSettings


class PolicyOutput(NamedTuple):
    """A language model's outputs for each token of some responses."""

    logprobs: Tensor
    hidden: Tensor  # The output layer's input, at the position before the token.
    entropy: Tensor | None = None


def _path_with_a_head(model: Any) -> Any:
    if (path := hf.path_of_lm(model)).width is None:
        raise UserValueError(
            f"{type(model).__name__} must have one output layer, and call it once. If its forward "
            "was replaced, as by another trainer, a copy of it runs the original: pass the plain "
            "model"
        )
    return path


def width_of(model: Any) -> int:
    """The width of the output layer's input, which a critic or a score head reads."""
    return _path_with_a_head(model).width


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

    def forward(self, episodes: Episodes, with_entropy: bool = False) -> PolicyOutput:
        """Runs one micro-batch, with gradients if they are on."""
        tokens = torch.cat([episodes.prompt_tokens, episodes.tokens], -1)
        seen = torch.cat([episodes.prompt_mask, episodes.attended], -1)
        scored = torch.cat([torch.zeros_like(episodes.prompt_mask), episodes.mask], -1)
        batch, temperature = hf.Batch(tokens, seen, scored), self.config.temperature

        def formula(head: hf.Head, tokens: Tensor, _: Tensor) -> tuple[Tensor, ...]:
            logprobs, *entropy = head.logprobs(tokens, temperature, with_entropy, allow_sync=True)
            return logprobs, head.hidden, *entropy

        with running(self.model, self.config.bf16, self.config.gradient_checkpointing):
            path = _path_with_a_head(self.model)
            results = hf.read(self.model, path, batch, formula, wide_head=True)
        return PolicyOutput(*(batch.spread(x, episodes.prompt_tokens.shape[1]) for x in results))

    @torch.no_grad()
    def logprobs(self, episodes: Episodes) -> Tensor:
        """Computes the log-probs of the responses' tokens in micro-batches, with no gradient."""
        result = torch.zeros_like(episodes.mask, dtype=torch.float32)
        for at, some in episodes.split(self.config.micro_batch_size):
            result[at] = self.forward(some).logprobs.float()
        return result
