"""Which data are held out, and the order that the rest is used in."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence

_MOST_HELD_OUT = 64
_FEWEST_PROMPTS = 10


def hold_out(
    prompts: Sequence[str], seed: int, most: int = _MOST_HELD_OUT
) -> tuple[list[str], list[str]]:
    """Splits prompts into (to train on, to evaluate on).

    A fifth of the distinct prompts are held out, up to `most`.
    """
    distinct = list(dict.fromkeys(prompts))
    held_out = random.Random(seed).sample(distinct, min(len(distinct) // 5, most))
    excluded = set(held_out)
    return [prompt for prompt in prompts if prompt not in excluded], held_out


def held_out_rows(prompts: Iterable[str], share: float, seed: int) -> set[int]:
    """Picks about `share` of the rows to hold out, given each row's prompt.

    Rows with the same prompt stay on one side, unless there are too few prompts to choose from.
    """
    groups: dict[str, list[int]] = {}
    for row, prompt in enumerate(prompts):
        groups.setdefault(prompt, []).append(row)
    count = sum(map(len, groups.values()))
    if len(groups) < _FEWEST_PROMPTS or max(map(len, groups.values())) > count / 2:
        groups = {str(row): [row] for row in range(count)}
    held: set[int] = set()
    # By hash, so that the choice hardly changes as labels are added.
    order = sorted(groups, key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest())
    for key in order[:-1]:
        if len(held) < share * count:
            held.update(groups[key])
    return held


def shuffled(prompts: Sequence[str], key: object, start: int = 0) -> Iterator[str]:
    """Yields the prompts in random order for ever, going through all before any repeats.

    `key` seeds the order, and the first `start` are skipped.
    """
    done, within = divmod(start, len(prompts))
    passes = (
        random.Random(f"{key} {n}").sample(prompts, len(prompts)) for n in itertools.count(done)
    )
    return itertools.islice(itertools.chain.from_iterable(passes), within, None)
