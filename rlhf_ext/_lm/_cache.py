"""A model's key-value cache, held as the keyword argument that the model takes it back by."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

Cache = dict[str, Any]

# transformers has renamed it. A model takes its cache back under the name it gave it.
_NAMES = ("cache", "past_key_values")


def cache_of(output: Mapping[str, Any]) -> Cache:
    """The cache in a model's output; empty if there is none."""
    return {name: held for name, held in output.items() if name in _NAMES}


def keep_rows(cache: Cache, rows: Tensor) -> None:
    """Drops all other rows of the batch from the cache."""
    for held in cache.values():
        held.reorder_cache(rows)


def skip_padding_check(cache: Cache) -> None:
    """Keeps transformers from looking for padding at each token, which waits for the device.

    It leaves that out for a cache whose layers all call themselves compileable.
    """
    for held in cache.values():
        for layer in getattr(held, "layers", ()):
            if getattr(type(layer), "is_compileable", None) is False:
                layer.is_compileable = True
