"""Finds out what a model does by running it on a few tokens, as no config says so reliably."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext._errors import UserValueError
from rlhf_ext._lm._cache import Cache, keep_rows

# The type of `LanguageModel.run`.
_Run = Callable[..., tuple[Tensor, Tensor, Cache]]


@torch.no_grad()
def head_of(model: Any) -> tuple[bool, int]:
    """Probes the output layer. Returns whether it is purely linear, and its input's width.

    Purely linear means that the logits are the layer's product and nothing more.
    """
    head, calls = model.get_output_embeddings(), []
    with head.register_forward_hook(lambda _, args, output: calls.append((args[0], output))):
        logits = model(input_ids=torch.ones(1, 1, dtype=torch.long, device=model.device)).logits
    if len(calls) != 1:
        raise UserValueError(
            f"{type(model).__name__} must call its output layer once a forward pass"
        )
    hidden, output = calls[0]
    # Both checks are needed. A soft cap leaves small logits as they are, but makes a new tensor;
    # an in-place scale keeps the tensor, but changes its values.
    linear = (
        type(head) is nn.Linear
        and logits is output
        and torch.equal(logits, nn.functional.linear(hidden, head.weight, head.bias))
    )
    return linear, hidden.shape[-1]


@torch.no_grad()
def shortcuts_of(run: _Run, device: torch.device) -> tuple[bool, bool, bool]:
    """Tests which shortcuts leave the model's results unchanged.

    Returns a flag each for padding, a key-value cache, and dropping rows while sampling.
    """
    padded = torch.tensor([[0, 0, 0, 1, 2, 1]], device=device)
    bare = padded[:, 3:]

    def uncached(tokens: Tensor) -> Tensor:
        return run(tokens, tokens > 0, 1, use_cache=False)[0]

    def cached(tokens: Tensor) -> Tensor:
        """The last row's final state, using the cache. Other rows leave before the last token."""
        cache = run(tokens[:, :-1], tokens[:, :-1] > 0, 1, use_cache=True)[2]
        if len(tokens) > 1:
            keep_rows(cache, tokens.new_tensor([len(tokens) - 1]))
        return run(tokens[-1:, -1:], tokens[-1:] > 0, 1, use_cache=True, **cache)[0]

    def agrees(last_state: Callable[[Tensor], Tensor], tokens: Tensor) -> bool:
        try:
            found = last_state(tokens)
        except (RuntimeError, ValueError, IndexError, AttributeError, TypeError):
            return False
        # A GPU may be set to multiply float32 with the precision of 16 bits.
        rounding = max(1e-4 if plain.is_cpu else 1e-2, 16 * torch.finfo(plain.dtype).eps)
        return not (found - plain).float().norm() > rounding * plain.float().norm()

    with torch.autocast(device.type, enabled=False):
        plain = uncached(bare)
        takes_padding = agrees(uncached, padded)
        row = padded if takes_padding else bare
        has_cache = agrees(cached, row)
        drops_rows = not has_cache or agrees(cached, torch.cat([torch.full_like(row, 2), row]))
        return takes_padding, has_cache, drops_rows
