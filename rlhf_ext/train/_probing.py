"""What a model does, seen from small runs: every family names these things differently."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# As `Policy.run`.
_Run = Callable[..., tuple[Tensor, Tensor, dict[str, Any]]]


@torch.no_grad()
def head_of(model: Any) -> tuple[bool, int]:
    """Whether the logits are the output layer's product and nothing more, and its input's width."""
    head, calls = model.get_output_embeddings(), []
    with head.register_forward_hook(lambda _, args, output: calls.append((args[0], output))):
        logits = model(input_ids=torch.ones(1, 1, dtype=torch.long, device=model.device)).logits
    if len(calls) != 1:
        raise ValueError(f"{type(model).__name__} must call its output layer once a forward pass")
    hidden, output = calls[0]
    # A cap changes no bit of a small logit, but makes a new tensor; an in-place scale the reverse.
    linear = (
        type(head) is nn.Linear
        and logits is output
        and torch.equal(logits, nn.functional.linear(hidden, head.weight, head.bias))
    )
    return linear, hidden.shape[-1]


@torch.no_grad()
def shortcuts_of(run: _Run, device: torch.device) -> tuple[bool, bool]:
    """Whether padding leaves the result alone, and whether a cache does."""
    tokens = torch.tensor([[0, 0, 0, 1, 2, 1]], device=device)

    def last_state(tokens: Tensor, cached: bool) -> Tensor:
        cache = run(tokens[:, :-1], tokens[:, :-1] > 0, 1, use_cache=True)[2] if cached else {}
        new = tokens[:, -1:] if cached else tokens
        return run(new, tokens > 0, 1, use_cache=cached, **cache)[0]

    def agrees(tokens: Tensor, cached: bool) -> bool:
        try:
            found = last_state(tokens, cached)
        except (RuntimeError, ValueError, IndexError):
            return False
        # A GPU may be set to multiply float32 with the precision of 16 bits.
        rounding = max(1e-4 if plain.is_cpu else 1e-2, 16 * torch.finfo(plain.dtype).eps)
        return not (found - plain).float().norm() > rounding * plain.float().norm()

    with torch.autocast(device.type, enabled=False):
        plain = last_state(tokens[:, 3:], cached=False)
        takes_padding = agrees(tokens, cached=False)
        return takes_padding, agrees(tokens if takes_padding else tokens[:, 3:], cached=True)
