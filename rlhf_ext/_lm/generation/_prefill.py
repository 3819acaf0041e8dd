"""Prefill: reads a batch of prompts in one pass, for the first logits and the cache."""

from torch import Tensor

from rlhf_ext._lm.models._cache import Cache, keep_rows
from rlhf_ext._lm.models._model import LanguageModel


def prefill(
    policy: LanguageModel, tokens: Tensor, seen: Tensor, cached: bool, repeats: bool
) -> tuple[Tensor, Tensor, Cache]:
    """Returns the last hidden states, their logits and the cache.

    With `repeats`, a prompt that stands in consecutive rows is read only once.
    """
    if not (repeats and policy.drops_rows):
        return policy.run(tokens, seen, 1, use_cache=cached)
    distinct, rows = tokens.masked_fill(~seen, -1).unique_consecutive(dim=0, return_inverse=True)
    hidden, logits, cache = policy.run(distinct.clamp(min=0), distinct >= 0, 1, use_cache=cached)
    keep_rows(cache, rows)
    return hidden[rows], logits[rows], cache
