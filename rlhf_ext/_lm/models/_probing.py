"""Finds out which shortcuts a model allows in sampling, by running it on a few tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.models._cache import Cache, keep_rows
from rlhf_ext._lm.text._codec import context_of
from rlhf_ext.hf import agree

# The type of `LanguageModel.run`.
_Run = Callable[..., tuple[Tensor, Tensor, Cache]]


@torch.no_grad()
def check_positions(model: Any, run: _Run) -> None:
    """Refuses a model that does not number a row's positions from 0, as `run` does."""
    tokens = torch.tensor([[2, 1, 2]], device=model.device)
    with torch.autocast(model.device.type, enabled=False):
        own = model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits
        if not agree(run(tokens, tokens > 0, 3, use_cache=False)[1], own):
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
        return agree(found, plain)

    with torch.autocast(device.type, enabled=False):
        plain = _uncached(run, bare)
        takes_padding = agrees(_uncached, padded)
        row = padded if takes_padding else bare
        has_cache = agrees(_cached, row)
        drops_rows = not has_cache or agrees(_cached, torch.cat([torch.full_like(row, 2), row]))
        return takes_padding, has_cache, drops_rows


@torch.no_grad()
def caches_past(window: int, model: Any, run: _Run) -> bool:
    """Tests the cache on a row longer than `window`. Moshi has a window only with its cache."""
    length = min(2 * window + 2, context_of(model) or 2**31)
    tokens = 1 + torch.arange(length, device=model.device)[None] * 2 // length
    with torch.autocast(model.device.type, enabled=False):
        return agree(_cached(run, tokens), _uncached(run, tokens))
