"""Rebuilds the split of a stored run that drew it from its seed. No new run does.

Such a run did not save its split, but its order of batches, the prompts of its labels and what it
can be evaluated on all depend on it.
"""

import dataclasses
import hashlib
import random
from collections.abc import Iterable, Sequence

from rlhf_ext._data._held_out import HoldOut

_MOST_HELD_OUT = 64
_FEWEST_PROMPTS = 10


def hold_out(prompts: Sequence[str], seed: int) -> tuple[list[str], list[str]]:
    """Splits prompts into (to train on, to evaluate on).

    A fifth of the distinct prompts are held out, up to 64.
    """
    distinct = list(dict.fromkeys(prompts))
    held_out = random.Random(seed).sample(distinct, min(len(distinct) // 5, _MOST_HELD_OUT))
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


@dataclasses.dataclass(frozen=True)
class SeededSplit(HoldOut):
    """What a stored run with this seed held out."""

    seed: int

    def rows(self, prompts: Iterable[str]) -> set[int]:
        return held_out_rows(prompts, self.share, self.seed)

    def split(self, prompts: Sequence[str]) -> tuple[list[str], list[str]]:
        return hold_out(prompts, self.seed)

    def among_the_rest(self, share: float) -> HoldOut:
        return SeededSplit(share, self.seed)
