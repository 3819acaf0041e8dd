"""The order in which prompts are used."""

import itertools
import random
from collections.abc import Iterator, Sequence

from rlhf_ext._data._record import AnyPrompt


def shuffled(prompts: Sequence[AnyPrompt], key: object, start: int = 0) -> Iterator[AnyPrompt]:
    """Yields the prompts in random order for ever, going through all before any repeats.

    `key` seeds the order, and the first `start` are skipped.
    """
    done, within = divmod(start, len(prompts))
    passes = (
        random.Random(f"{key} {n}").sample(prompts, len(prompts)) for n in itertools.count(done)
    )
    return itertools.islice(itertools.chain.from_iterable(passes), within, None)
