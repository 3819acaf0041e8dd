"""Which prompts are kept from training: one rule, which every command follows.

A hash of a prompt's opening gives it a position from 0 to 1, and it is held out if that is below
the share to hold out. So no seed or order changes it, and a larger share holds a smaller one.

A book is held out by its end, because `sft` learns it as running text. A passage's position is
therefore its distance from that end.
"""

import collections
import dataclasses
import hashlib
import unicodedata
from collections.abc import Iterable, Sequence

from rlhf_ext._data._record import AnyPrompt, Prompt, PromptLike, distinct, turns_of

HELD_OUT = 0.1  # Every command's default share, so that none learns what another holds out.
_LONGEST_WORD = 40  # In characters. Some languages have no spaces to cut at.


def opening_of(prompt: PromptLike) -> Prompt:
    """A conversation up to its first user turn, which all of its later turns share."""
    turns = turns_of(prompt)
    asked = next((at for at, one in enumerate(turns) if one["role"] == "user"), len(turns))
    return Prompt(turns[: asked + 1])


def _wording(prompt: PromptLike) -> str:
    """What a prompt says, whichever way a file spells its roles, spaces and accents."""
    words = (word for one in turns_of(prompt) for word in one["content"].split())
    return unicodedata.normalize("NFC", " ".join(words))


def _position(prompt: PromptLike) -> float:
    if isinstance(prompt, Prompt) and prompt.share_left is not None:
        return prompt.share_left
    text = _wording(opening_of(prompt)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(text).digest()[:6], "big") / 2**48


@dataclasses.dataclass(frozen=True)
class HoldOut:
    """Holds out about `share` of all prompts."""

    share: float

    def rows(self, prompts: Iterable[PromptLike]) -> set[int]:
        """The rows to hold out, given each row's prompt.

        Something must be left to train on, so an opening that most rows share is never held out,
        and neither is a whole file.
        """
        positions = [_position(prompt) for prompt in prompts]
        counts = collections.Counter(positions)
        held = {
            row
            for row, position in enumerate(positions)
            if position < self.share and counts[position] <= len(positions) / 2
        }
        return held if len(held) < len(positions) else set()

    def split(self, prompts: Sequence[AnyPrompt]) -> tuple[list[AnyPrompt], list[AnyPrompt]]:
        """Returns the prompts to train on, and the distinct ones held out, in no file's order."""
        held = self.rows(prompts)
        training = [prompt for row, prompt in enumerate(prompts) if row not in held]
        return training, sorted(distinct(prompts[row] for row in sorted(held)), key=_position)

    def split_book(self, book: str) -> tuple[str, str]:
        """Returns the text to train on, and the book's end, which has every held-out passage."""
        if not self.share:
            return book, ""
        limit = int(len(book) * (1 - self.share))
        nearby = max(limit - _LONGEST_WORD, 0), limit + 1
        space = max(book.rfind(mark, *nearby) for mark in " \n")
        at = space if space > 0 else limit
        return book[:at], book[at:]

    def among_the_rest(self, share: float) -> "HoldOut":
        """The rule that holds out `share` of the prompts that this one leaves for training."""
        return HoldOut(self.share + (1 - self.share) * share if share else 0)


def without(prompts: Sequence[AnyPrompt], others: Iterable[PromptLike]) -> list[AnyPrompt]:
    """The prompts that are not among `others`, however they are spelled.

    Where one wording comes with several tasks for an environment, the task must match too.
    """
    if not (excluded := _tasks_by_wording(others)):
        return list(prompts)
    own = _tasks_by_wording(prompts)

    def is_excluded(prompt: PromptLike) -> bool:
        tasks = excluded.get(wording := _wording(prompt), set())
        has_several = max(len(tasks), len(own[wording])) > 1
        return _task_of(prompt) in tasks if has_several else bool(tasks)

    return [prompt for prompt in prompts if not is_excluded(prompt)]


def _task_of(prompt: PromptLike) -> str:
    return prompt.task if isinstance(prompt, Prompt) else ""


def _tasks_by_wording(prompts: Iterable[PromptLike]) -> dict[str, set[str]]:
    tasks = dict[str, set[str]]()
    for prompt in prompts:
        tasks.setdefault(_wording(prompt), set()).add(_task_of(prompt))
    return tasks
