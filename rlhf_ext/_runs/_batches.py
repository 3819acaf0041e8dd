"""Deals a run's prompts out to its steps and processes."""

import itertools
from collections.abc import Iterator, Sequence

from rlhf_ext._data import shuffled
from rlhf_ext._errors import UserValueError
from rlhf_ext._runs._ranks import Ranks


def batches(
    prompts: Sequence[str], size: int, seed: int, first_step: int, ranks: Ranks
) -> Iterator[Sequence[str]]:
    """This rank's share of each step's batch, from `first_step` on and without end."""
    if size < ranks.count:
        raise UserValueError(
            f"batch_size must give each of the {ranks.count} processes a prompt, but has {size}"
        )
    order = shuffled(prompts, seed, first_step * size)
    return (ranks.share(list(itertools.islice(order, size))) for _ in itertools.count())
