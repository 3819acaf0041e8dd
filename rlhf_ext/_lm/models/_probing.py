"""Finds out what a model does by running it on a few tokens, as no config says so reliably."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.models._cache import Cache, keep_rows
from rlhf_ext._lm.models._running import without_cudnn_attention
from rlhf_ext._lm.text._codec import context_of

# The type of `LanguageModel.run`.
_Run = Callable[..., tuple[Tensor, Tensor, Cache]]
# Products that a soft cap leaves as they are, and that it turns into the cap.
_TINY, _HUGE = 2.0**-30, 2.0**60


def _agree(found: Tensor, expected: Tensor) -> bool:
    # A GPU may be set to multiply float32 with the precision of 16 bits.
    rounding = max(1e-4 if expected.is_cpu else 1e-2, 16 * torch.finfo(expected.dtype).eps)
    return not (found - expected).float().norm() > rounding * expected.float().norm()


@torch.no_grad()
def check_causal(model: Any) -> None:
    """Refuses a model that is not a decoder alone, or whose logits depend on later tokens."""

    def first_logits(*ids: int) -> Tensor:
        tokens = torch.tensor([ids], device=model.device)
        return model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits[:, 0]

    kind = type(model.eval()).__name__
    if getattr(model.config, "is_encoder_decoder", False):
        raise UserValueError(f"model must be causal, but {kind} is an encoder-decoder")
    with torch.autocast(model.device.type, enabled=False), without_cudnn_attention():
        if not _agree(first_logits(1, 1, 1, 1), first_logits(1, 2, 2, 2)):
            raise UserValueError(f"model must be causal, but {kind} sees the tokens that follow")


@torch.no_grad()
def head_of(model: Any) -> tuple[dict[str, Any] | None, int]:
    """Probes the output layer. Returns its options for `linear_logprobs`, and its input's width.

    The options are None unless the logits are the layer's product, at most scaled and soft-capped.
    """
    head, calls = model.get_output_embeddings(), []

    def logits_after(hook: Callable[..., Tensor | None]) -> Tensor:
        with head.register_forward_hook(hook):
            return model(input_ids=torch.ones(1, 1, dtype=torch.long, device=model.device)).logits

    logits_after(lambda _, args, output: calls.append((args[0], output.clone())))
    if len(calls) != 1:
        raise UserValueError(
            f"{type(model).__name__} must call its output layer once a forward pass"
        )
    (hidden, output), options = calls[0], None
    if type(head) is nn.Linear and torch.equal(output, F.linear(hidden, head.weight, head.bias)):
        # What follows the layer shows in the logits that the model makes of products we choose.
        products = torch.linspace(-60, 60, output.numel(), device=model.device)
        products[:2] = products.new_tensor([_TINY, _HUGE])[: len(products)]
        logits = logits_after(lambda *_: products.view_as(output).clone())
        if logits.shape == output.shape and len(products) > 2:
            options = _fit_scale_and_cap(products, logits.flatten())
    return options, hidden.shape[-1]


def _fit_scale_and_cap(products: Tensor, logits: Tensor) -> dict[str, Any] | None:
    """The `scale` and `softcap` that turn `products` into `logits`, if there are such."""
    scale, largest = logits[0].item() / _TINY, logits[1].item()
    if not (scale > 0 and largest > 0):
        return None
    softcap = largest if largest < scale * _HUGE / 2 else None
    expected = scale * products
    expected = expected if softcap is None else softcap * (expected / softcap).tanh()
    fits = torch.allclose(logits.float(), expected, rtol=1e-5, atol=0)
    return {"scale": scale, "softcap": softcap} if fits else None


@torch.no_grad()
def check_positions(model: Any, run: _Run) -> None:
    """Refuses a model that does not number a row's positions from 0, as `run` does."""
    tokens = torch.tensor([[2, 1, 2]], device=model.device)
    with torch.autocast(model.device.type, enabled=False):
        own = model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits
        if not _agree(run(tokens, tokens > 0, 3, use_cache=False)[1], own):
            raise UserValueError(
                f"model must number its positions from 0, but {type(model).__name__} does not"
            )


def _uncached(run: _Run, tokens: Tensor) -> Tensor:
    return run(tokens, tokens > 0, 1, use_cache=False)[0]


def _cached(run: _Run, tokens: Tensor) -> Tensor:
    """The last row's final state, using the cache. Other rows leave before the last token."""
    cache = run(tokens[:, :-1], tokens[:, :-1] > 0, 1, use_cache=True)[2]
    if len(tokens) > 1:
        keep_rows(cache, tokens.new_tensor([len(tokens) - 1]))
    return run(tokens[-1:, -1:], tokens[-1:] > 0, 1, use_cache=True, **cache)[0]


@torch.no_grad()
def shortcuts_of(run: _Run, device: torch.device) -> tuple[bool, bool, bool]:
    """Tests which shortcuts leave the model's results unchanged.

    Returns a flag each for padding, a key-value cache, and dropping rows while sampling.
    """
    padded = torch.tensor([[0, 0, 0, 1, 2, 1]], device=device)
    bare = padded[:, 3:]

    def agrees(last_state: Callable[[_Run, Tensor], Tensor], tokens: Tensor) -> bool:
        try:
            found = last_state(run, tokens)
        except (RuntimeError, ValueError, IndexError, AttributeError, TypeError):
            return False
        return _agree(found, plain)

    with torch.autocast(device.type, enabled=False):
        plain = _uncached(run, bare)
        takes_padding = agrees(_uncached, padded)
        row = padded if takes_padding else bare
        has_cache = agrees(_cached, row)
        drops_rows = not has_cache or agrees(_cached, torch.cat([torch.full_like(row, 2), row]))
        return takes_padding, has_cache, drops_rows


def window_of(model: Any) -> int | None:
    """The number of tokens past which the model's cache drops the oldest, if it does."""
    config = model.config.get_text_config()
    sizes = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


@torch.no_grad()
def caches_past(window: int, model: Any, run: _Run) -> bool:
    """Tests the cache on a row longer than `window`. Moshi has a window only with its cache."""
    length = min(2 * window + 2, context_of(model) or 2**31)
    tokens = 1 + torch.arange(length, device=model.device)[None] * 2 // length
    with torch.autocast(model.device.type, enabled=False):
        return _agree(_cached(run, tokens), _uncached(run, tokens))
