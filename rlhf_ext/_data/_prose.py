"""Splits prose into paragraphs and sentences, and cuts a book into prompts."""

import itertools
import re
from typing import Any

from rlhf_ext._data._conversations import turn
from rlhf_ext._data._record import Prompt

# Only from the first of a run of marks, or the search would be quadratic in its length.
_END = re.compile(r"""(?<![.!?])[.!?]+["'\u2019\u201d)\]_*]*\s+(?=["'\u2018\u201c(\[_*]*(\w))""")
# Titles, and initials other than "I".
_NO_END = re.compile(r"(?:\b(?:Mrs?|Ms|Dr|St|Prof|Jr|Sr|vs|e\.g|i\.e)|(?<![\w'])[A-HJ-Z])\.$")
_ENDED = re.compile(r"""[.!?]["'\u2019\u201d)\]_*]*$""")


def wrapped_at(text: str) -> int | None:
    """Detects prose that is wrapped to a fixed width.

    Returns the number of a line whose sentence runs on into the next, or None if it is not wrapped.
    """
    lines = [line.strip() for line in text.split("\n")]
    widths = sorted(len(line) for line in lines if line)
    if len(widths) < 8 or not 50 <= (width := widths[len(widths) * 9 // 10]) <= 120:
        return None
    running_on = [
        number
        for number, (line, following) in enumerate(itertools.pairwise(lines), 1)
        if len(line) > 0.8 * width and following[:1].islower()
    ]
    has_sentences = sum(bool(_END.search(line)) for line in lines) > len(widths) / 20
    return running_on[0] if has_sentences and len(running_on) > len(widths) / 3 else None


def paragraphs(text: str) -> list[str]:
    """Splits text into paragraphs: at blank lines if it is wrapped, and else at every line."""
    parts = re.split(r"\n\s*\n" if wrapped_at(text) else r"\n", text)
    return [" ".join(part.split()) for part in parts if part.strip()]


def sentences(paragraph: str) -> list[str]:
    """Splits a paragraph into sentences."""
    starts = [0] + [
        end.end()
        for end in _END.finditer(paragraph)
        if not end[1].islower()
        and not _NO_END.search(paragraph, max(end.start() - 8, 0), end.start() + 1)
    ]
    parts = (paragraph[a:b].strip() for a, b in itertools.pairwise([*starts, len(paragraph)]))
    return [part for part in parts if part]


def passages(text: str, tokenizer: Any, shortest: int, longest: int) -> list[Prompt]:
    """Cuts a book into prompts, each with its place in the book."""
    book, end, starts = " ".join(paragraphs(text)), 0, dict[str, int]()
    runs = _runs_of_sentences(text, tokenizer, shortest, longest)
    for run in runs:
        start = book.index(run, end)
        end = start + len(run)
        starts.setdefault(run, start)  # A passage that recurs has the place of its first copy.
    return [Prompt([turn("user", run)], share_left=1 - starts[run] / len(book)) for run in runs]


def _runs_of_sentences(text: str, tokenizer: Any, shortest: int, longest: int) -> list[str]:
    """Cuts text into runs of whole sentences, of `shortest` to `longest` tokens. None overlap."""
    found: list[str] = []
    run: list[str] = []

    def length() -> int:
        return len(tokenizer(" ".join(run), add_special_tokens=False, verbose=False)["input_ids"])

    for sentence in itertools.chain.from_iterable(map(sentences, paragraphs(text))):
        # What does not end as a sentence is a heading.
        run = [*run, sentence] if _ENDED.search(sentence) else []
        while run and length() > longest:
            del run[0]
        if run and length() >= shortest:
            found.append(" ".join(run))
            run = []
    return found
