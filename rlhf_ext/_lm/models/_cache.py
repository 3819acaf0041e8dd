"""A model's key-value cache, held as the keyword argument that the model takes it back by."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

Cache = dict[str, Any]

# The name depends on the version of transformers. A model takes back the name that it gave.
_NAMES = ("cache", "past_key_values")


def cache_of(output: Mapping[str, Any]) -> Cache:
    """The cache in a model's output; empty if there is none."""
    return {name: held for name, held in output.items() if name in _NAMES}


def keep_rows(cache: Cache, rows: Tensor) -> None:
    """Keeps only `rows` of the batch in the cache."""
    for held in cache.values():
        held.reorder_cache(rows)


def skip_padding_check(cache: Cache) -> None:
    """Keeps transformers from looking for padding at each token, which waits for the device.

    transformers skips that check if all the cache's layers are marked compileable.
    """
    for held in cache.values():
        for layer in getattr(held, "layers", ()):
            if getattr(type(layer), "is_compileable", None) is False:
                layer.is_compileable = True
