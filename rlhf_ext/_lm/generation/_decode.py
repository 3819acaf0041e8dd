"""Decode: draws a token for each row and feeds it back, until the rows have ended."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhf_ext import _backend, token_logprobs
from rlhf_ext._lm.generation._interface import Generated
from rlhf_ext._lm.generation._stopping import StopRule
from rlhf_ext._lm.models._cache import Cache, keep_rows, skip_padding_check
from rlhf_ext._lm.models._model import LanguageModel

# On a device, ended rows are looked for only once in this many tokens, as each look waits for it.
_TOKENS_BETWEEN_WAITS = 4


def draw(logits: Tensor, temperature: float, uniforms: Tensor) -> Tensor:
    """Samples a token for each row by inverting the cumulative distribution.

    That takes one random number per token, not one per logit.
    """
    probabilities = (logits.float() / temperature).softmax(-1)
    # In float32 a sum near 1 would swallow the rare tokens.
    edges = probabilities.cumsum(-1, dtype=uniforms.dtype)
    tokens = torch.searchsorted(edges, uniforms * edges[:, -1:], right=True)
    return tokens.clamp(max=logits.shape[-1] - 1)  # Only NaN gets past the end.


def decode(
    policy: LanguageModel,
    critic: Callable[[Tensor], Tensor],
    rule: StopRule,
    prompts: tuple[Tensor, Tensor],
    prefilled: tuple[Tensor, Tensor, Cache],
    uniforms: Tensor,
    cached: bool,
) -> Generated:
    """Continues `prompts`, given as ids and their mask, with one of `uniforms` for each token."""
    (tokens, seen), (hidden, logits, cache) = prompts, prefilled
    count, temperature = len(tokens), policy.config.temperature
    look_every = 1 if _backend.on_host(tokens) else _TOKENS_BETWEEN_WAITS
    if look_every > 1:
        skip_padding_check(cache)
    rule.prepare(logits)

    rows, going = torch.arange(count, device=tokens.device), torch.ones_like(seen[:, :1])
    steps, recent = [], tokens[:, :0]
    for index in range(uniforms.shape[1]):
        token = draw(logits[:, 0], temperature, uniforms[:, index : index + 1])
        logprob = token_logprobs(logits, token, going, temperature=temperature)
        steps.append((rows, token, going, logprob.float(), critic(hidden)))
        seen = torch.cat([seen, going], -1)
        going = going & ~rule.ends(token, index)
        # A model with no cache to rely on reads the whole text again.
        tokens, cache = (token, cache) if cached else (torch.cat([tokens, token], -1), {})
        if rule.reach > 1:
            recent = torch.cat([recent, token], -1)[:, -rule.reach - look_every :]
        if (index + 1) % look_every == 0:
            if rule.reach > 1:
                new, offset = recent.shape[1] - look_every, index + 1 - recent.shape[1]
                going &= going.new_tensor(
                    [[not rule.length(x, new, offset)] for x in recent.tolist()]
                )
            left = going[:, 0].nonzero()[:, 0]
            if len(left) == 0:
                break
            if len(left) < len(rows) and policy.drops_rows:  # Rows that have ended leave the batch.
                rows, tokens, seen, going, uniforms, recent = (
                    x[left] for x in (rows, tokens, seen, going, uniforms, recent)
                )
                keep_rows(cache, left)
        hidden, logits, cache = policy.run(tokens, seen, 1, use_cache=cached, **cache)

    tokens, mask, logprobs, values = _by_row(count, steps)
    truncated, final_values = _by_row(count, [(rows, going, critic(hidden))])
    if rule.reach > 1:  # A row may have run a few tokens past its stop string.
        ids = zip(tokens.tolist(), mask.sum(-1).tolist(), strict=True)
        ends = rows.new_tensor([[rule.length(row[:n]) or len(steps) + 1] for row, n in ids])
        mask &= torch.arange(len(steps), device=mask.device) < ends
        truncated &= ends > len(steps)
    longest = int(mask.sum(-1).max())
    per_token = (x[:, :longest] for x in (tokens, mask, mask, logprobs, logprobs, values))
    return Generated._make([*per_token, truncated[:, 0], final_values[:, 0]])


def _by_row(count: int, steps: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    """Joins steps of (rows, *columns) into `[count, steps]` tensors, with 0 for absent rows."""
    rows, *columns = zip(*steps, strict=True)
    at = torch.cat(rows), torch.cat([torch.full_like(some, i) for i, some in enumerate(rows)])
    joined = (torch.cat(column)[:, 0] for column in columns)
    return [x.new_zeros(count, len(steps)).index_put_(at, x) for x in joined]
