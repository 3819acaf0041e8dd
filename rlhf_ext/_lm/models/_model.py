"""Runs a causal language model for the log-probs and hidden states of responses."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf_ext import hf, ops
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext._lm.models import _probing
from rlhf_ext._lm.models._cache import Cache, cache_of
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
    """Wraps a causal language model of transformers, which it probes to learn how to run it."""

    def __init__(self, model: Any, config: SamplingSettings) -> None:
        if not hasattr(model, "generation_config"):
            raise UserTypeError(f"model must be a loaded causal LM, got {type(model).__name__}")
        self.model, self.config = model.eval(), config
        # They are for a mixture of experts' balancing loss, which fails with a cache.
        routes = getattr(model.config.get_text_config(), "output_router_logits", False)
        self._options = {"output_router_logits": False} if routes else {}
        # While it is set, this makes the logits in place of the model's output layer.
        self._logits_of: Callable[[Tensor], Tensor] | None = None
        self._caches_past_window: bool | None = None
        self.width = width_of(model)
        with hf.without_cudnn_attention(), hf.undisturbed(hf.Model(model)):
            _probing.check_positions(model, self.run)
            shortcuts = _probing.shortcuts_of(self.run, model.device)
        self.takes_padding, self._has_cache, self.drops_rows = shortcuts
        if not self.takes_padding:
            warnings.warn(
                f"Padding changes the results of {type(model).__name__}, so it will sample one row "
                "at a time, which is slow.",
                stacklevel=3,
            )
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

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Inside the block, `run` gives the very logits that `forward` takes its log-probs from."""
        with running(self.model, self.config.bf16):
            if (path := hf.path_of_lm(self.model)).logits is hf.Logits.FUSED:
                head = self.model.get_output_embeddings()
                self._logits_of = ops.logits_function(head.weight, head.bias, path.softcap)
            try:
                yield
            finally:
                self._logits_of = None

    def has_cache(self, length: int) -> bool:
        """Whether the key-value cache leaves the results unchanged in a row of that length."""
        window = hf.window_of(self.model.config.get_text_config())
        if not self._has_cache or window is None or length <= window:
            return self._has_cache
        if self._caches_past_window is None:
            with hf.undisturbed(hf.Model(self.model)):
                self._caches_past_window = _probing.caches_past(window, self.model, self.run)
        return self._caches_past_window

    def run(
        self, tokens: Tensor, seen: Tensor, last: int, **caching: object
    ) -> tuple[Tensor, Tensor, Cache]:
        """Runs the model. Returns the head's input, the logits and the cache.

        The first two are for the `last` positions only. `seen` is the attention mask, which covers
        the cached positions too.
        """
        head, inputs = self.model.get_output_embeddings(), []
        logits_of = self._logits_of

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            inputs.append(hidden := args[0][:, -last:])
            if logits_of:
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
