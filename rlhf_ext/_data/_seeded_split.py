"""Rebuilds the split of a stored run that drew it from its seed. No new run does.

Such a run did not save its split, but its order of batches, the prompts of its labels and what it
can be evaluated on all depend on it.
"""

import dataclasses
import hashlib
import random
from collections.abc import Iterable, Sequence

from rlhf_ext._data._held_out import HoldOut
from rlhf_ext._data._record import AnyPrompt, PromptLike, distinct, text_of

_MOST_HELD_OUT = 64
_FEWEST_PROMPTS = 10


@dataclasses.dataclass(frozen=True)
class SeededSplit(HoldOut):
    """What a stored run with this seed held out."""

    seed: int

    def rows(self, prompts: Iterable[PromptLike]) -> set[int]:
        """Picks about `share` of the rows to hold out, given each row's prompt.

        Rows with the same prompt stay on one side, unless there are too few prompts to choose from.
        """
        groups: dict[str, list[int]] = {}
        for row, prompt in enumerate(prompts):
            groups.setdefault(text_of(prompt), []).append(row)
        count = sum(map(len, groups.values()))
        if len(groups) < _FEWEST_PROMPTS or max(map(len, groups.values())) > count / 2:
            groups = {str(row): [row] for row in range(count)}
        held: set[int] = set()
        # By hash, so that the choice hardly changes as labels are added.
        order = sorted(groups, key=lambda x: hashlib.sha256(f"{self.seed} {x}".encode()).digest())
        for key in order[:-1]:
            if len(held) < self.share * count:
                held.update(groups[key])
        return held

    def split(self, prompts: Sequence[AnyPrompt]) -> tuple[list[AnyPrompt], list[AnyPrompt]]:
        """Returns the prompts to train on, and a fifth of the distinct ones, up to 64."""
        choices = distinct(prompts)
        held_out = random.Random(self.seed).sample(choices, min(len(choices) // 5, _MOST_HELD_OUT))
        excluded = set(map(text_of, held_out))
        return [prompt for prompt in prompts if text_of(prompt) not in excluded], held_out

    def among_the_rest(self, share: float) -> HoldOut:
        return SeededSplit(share, self.seed)
