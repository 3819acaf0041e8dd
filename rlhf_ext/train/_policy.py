"""A causal language model with a value head.

The log-prob and the value of a token both come from the position before it.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlhf_ext import (
    linear_logprobs,
    linear_logprobs_and_entropy,
    token_logprobs,
    token_logprobs_and_entropy,
)
from rlhf_ext.train import _probing
from rlhf_ext.train._config import Sampling
from rlhf_ext.train._episodes import Episodes

# transformers has renamed it. A model takes its cache back under the name it gave it.
_CACHE_NAMES = ("cache", "past_key_values")


class Judged(NamedTuple):
    logprobs: Tensor
    values: Tensor
    entropy: Tensor | None


class Policy(nn.Module):
    def __init__(self, model: Any, config: Sampling) -> None:
        super().__init__()
        if not hasattr(model, "generation_config"):
            raise TypeError(f"model must be a loaded causal LM, got {type(model).__name__}")
        self.model, self.config = model.eval(), config
        self.head_is_linear, width = _probing.head_of(model)
        self.value_head = nn.Linear(width, 1, device=model.device, dtype=torch.float32)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)
        self.takes_padding, self.has_cache = _probing.shortcuts_of(self.run, model.device)
        if not self.takes_padding:
            warnings.warn(
                f"Padding changes the results of {type(model).__name__}, so it will run one row at "
                "a time, which is slow.",
                stacklevel=3,
            )
        if config.gradient_checkpointing:
            layers_of(model)

    def forward(self, episodes: Episodes, with_entropy: bool = False) -> Judged:
        tokens = torch.cat([episodes.prompt_tokens, episodes.tokens[:, :-1]], -1)
        seen = torch.cat([episodes.prompt_mask, episodes.mask[:, :-1]], -1)
        last, fused = episodes.tokens.shape[1], self.head_is_linear
        targets, temperature = (episodes.tokens, episodes.mask), self.config.temperature
        with running(self.model, self.config.bf16, self.config.gradient_checkpointing):
            hidden, logits, _ = self.run(tokens, seen, last, skip_head=fused, use_cache=False)
            op: Any
            if fused:
                head = self.model.get_output_embeddings()
                op = linear_logprobs_and_entropy if with_entropy else linear_logprobs
                result = op(hidden, head.weight, *targets, bias=head.bias, temperature=temperature)
            else:
                op = token_logprobs_and_entropy if with_entropy else token_logprobs
                result = op(logits, *targets, temperature=temperature)
        logprobs, entropy = result if with_entropy else (result, None)
        return Judged(logprobs, self.values(hidden), entropy)

    @torch.no_grad()
    def logprobs(self, episodes: Episodes) -> Tensor:
        result = torch.zeros_like(episodes.mask, dtype=torch.float32)
        for at, some in episodes.split(self.rows_at_once(self.config.micro_batch_size)):
            result[at] = self(some).logprobs.float()
        return result

    def rows_at_once(self, wanted: int | None) -> int | None:
        return wanted if self.takes_padding else 1

    def values(self, hidden: Tensor) -> Tensor:
        # In bfloat16 a value near 8 would move in steps of 0.06.
        with torch.autocast(hidden.device.type, enabled=False):
            return self.value_head(hidden.float()).squeeze(-1)

    def run(
        self, tokens: Tensor, seen: Tensor, last: int, skip_head: bool = False, **caching: object
    ) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The head's input and the logits at the `last` positions, and the cache.

        `seen` covers the cached positions too.
        """
        inputs = []

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            inputs.append(args[0][:, -last:])
            return inputs[0][:, :0] if skip_head else inputs[0]

        positions = (seen.cumsum(-1) - 1).clamp(min=0)  # Left padding must not shift them.
        with self.model.get_output_embeddings().register_forward_pre_hook(narrow):
            output = self.model(
                input_ids=tokens,
                attention_mask=seen.long(),
                position_ids=positions[:, -tokens.shape[1] :],
                **caching,
            )
        cache = {name: held for name, held in output.items() if name in _CACHE_NAMES}
        return inputs[0], output.logits, cache


def layers_of(model: Any) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    if not layers:
        raise ValueError(f"gradient_checkpointing must be off, as {type(model).__name__} has none")
    return layers


@contextlib.contextmanager
def recomputing(model: Any, on: bool) -> Iterator[None]:
    """Gradient checkpointing. That of transformers only works with dropout on."""
    with contextlib.ExitStack() as stack:
        for layer in layers_of(model) if on and torch.is_grad_enabled() else ():
            if "forward" in vars(layer):  # As Accelerate's hooks leave it.
                stack.callback(setattr, layer, "forward", layer.forward)
            else:
                stack.callback(delattr, layer, "forward")
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        yield


@contextlib.contextmanager
def running(model: Any, bf16: bool, recompute: bool = False) -> Iterator[None]:
    """With dropout off. An enclosing autocast stays on."""
    precision = (
        torch.autocast(model.device.type, torch.bfloat16) if bf16 else contextlib.nullcontext()
    )
    with precision, recomputing(model.eval(), recompute):
        yield
