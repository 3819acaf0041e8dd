"""Runs a causal language model for the log-probs and hidden states of responses."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf_ext import (
    linear_logprobs,
    linear_logprobs_and_entropy,
    ops,
    token_logprobs,
    token_logprobs_and_entropy,
)
from rlhf_ext._errors import UserTypeError
from rlhf_ext._lm.models import _probing
from rlhf_ext._lm.models._cache import Cache, cache_of
from rlhf_ext._lm.models._episodes import Episodes
from rlhf_ext._lm.models._running import layers_of, running, without_cudnn_attention
from rlhf_ext._settings import SamplingSettings


class PolicyOutput(NamedTuple):
    """A language model's outputs for each token of some responses."""

    logprobs: Tensor
    hidden: Tensor  # The output layer's input, at the position before the token.
    entropy: Tensor | None


class LanguageModel:
    """Wraps a causal language model of transformers, which it probes to learn how to run it."""

    def __init__(self, model: Any, config: SamplingSettings) -> None:
        if not hasattr(model, "generation_config"):
            raise UserTypeError(f"model must be a loaded causal LM, got {type(model).__name__}")
        self.model, self.config = model.eval(), config
        _probing.check_causal(model)
        # They are for a mixture of experts' balancing loss, which fails with a cache.
        routes = getattr(model.config.get_text_config(), "output_router_logits", False)
        self._options = {"output_router_logits": False} if routes else {}
        # While it is set, this makes the logits in place of the model's output layer.
        self._logits_of: Callable[[Tensor], Tensor] | None = None
        self._caches_past_window: bool | None = None
        with without_cudnn_attention():
            self.head_options, self.width = _probing.head_of(model)
            _probing.check_positions(model, self.run)
            shortcuts = _probing.shortcuts_of(self.run, model.device)
        self.takes_padding, self._has_cache, self.drops_rows = shortcuts
        if not self.takes_padding:
            warnings.warn(
                f"Padding changes the results of {type(model).__name__}, so it will run one row at "
                "a time, which is slow.",
                stacklevel=3,
            )
        if config.gradient_checkpointing:
            layers_of(model)

    def running(self, model: Any) -> "LanguageModel":
        """Wraps `model`, a copy of this one's, without probing again."""
        other = copy.copy(self)
        other.model = model
        return other

    def forward(self, episodes: Episodes, with_entropy: bool = False) -> PolicyOutput:
        """Runs one micro-batch, with gradients if they are on."""
        tokens = torch.cat([episodes.prompt_tokens, episodes.tokens[:, :-1]], -1)
        seen = torch.cat([episodes.prompt_mask, episodes.mask[:, :-1]], -1)
        last, fused = episodes.tokens.shape[1], self.head_options is not None
        targets, temperature = (episodes.tokens, episodes.mask), self.config.temperature
        with running(self.model, self.config.bf16, self.config.gradient_checkpointing):
            hidden, logits, _ = self.run(tokens, seen, last, skip_head=fused, use_cache=False)
            op: Any
            if self.head_options is not None:
                op = linear_logprobs_and_entropy if with_entropy else linear_logprobs
                head = self.model.get_output_embeddings()
                options = {"bias": head.bias, **self.head_options}
                options |= {"allow_sync": True, "float32_logits": True}
                result = op(hidden, head.weight, *targets, temperature=temperature, **options)
            else:
                op = token_logprobs_and_entropy if with_entropy else token_logprobs
                result = op(logits, *targets, temperature=temperature)
        logprobs, entropy = result if with_entropy else (result, None)
        return PolicyOutput(logprobs, hidden, entropy)

    @torch.no_grad()
    def logprobs(self, episodes: Episodes) -> Tensor:
        """Computes the log-probs of the responses' tokens in micro-batches, with no gradient."""
        result = torch.zeros_like(episodes.mask, dtype=torch.float32)
        for at, some in episodes.split(self.rows_at_once(self.config.micro_batch_size)):
            result[at] = self.forward(some).logprobs.float()
        return result

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Inside the block, `run` gives the very logits that `forward` takes its log-probs from."""
        with running(self.model, self.config.bf16):
            if self.head_options is not None:
                head, softcap = self.model.get_output_embeddings(), self.head_options["softcap"]
                self._logits_of = ops.logits_function(head.weight, head.bias, softcap)
            try:
                yield
            finally:
                self._logits_of = None

    def has_cache(self, length: int) -> bool:
        """Whether the key-value cache leaves the results unchanged in a row of that length."""
        window = _probing.window_of(self.model)
        if not self._has_cache or window is None or length <= window:
            return self._has_cache
        if self._caches_past_window is None:
            self._caches_past_window = _probing.caches_past(window, self.model, self.run)
        return self._caches_past_window

    def rows_at_once(self, wanted: int | None) -> int | None:
        """The rows to run in one pass: `wanted`, or 1 if padding changes the model's results."""
        return wanted if self.takes_padding else 1

    def run(
        self, tokens: Tensor, seen: Tensor, last: int, skip_head: bool = False, **caching: object
    ) -> tuple[Tensor, Tensor, Cache]:
        """Runs the model. Returns the head's input, the logits and the cache.

        The first two are for the `last` positions only. `seen` is the attention mask, which covers
        the cached positions too.
        """
        head, inputs = self.model.get_output_embeddings(), []
        logits_of = None if skip_head else self._logits_of

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            inputs.append(hidden := args[0][:, -last:])
            if skip_head or logits_of:
                return hidden[:, :0]
            # Logits that are not centred lose too much in 16 bits.
            stack.enter_context(torch.autocast(hidden.device.type, enabled=False))
            return hidden.to(self.model.dtype)

        positions = (seen.cumsum(-1) - 1).clamp(min=0)  # Left padding must not shift them.
        with contextlib.ExitStack() as stack:
            stack.enter_context(head.register_forward_pre_hook(narrow))
            if logits_of:  # The model still applies its own scale and cap to the result.
                stack.enter_context(head.register_forward_hook(lambda *_: logits_of(inputs[0])))
            output = self.model(
                input_ids=tokens,
                attention_mask=seen.long(),
                position_ids=positions[:, -tokens.shape[1] :],
                **self._options,
                **caching,
            )
        return inputs[0], output.logits, cache_of(output)
