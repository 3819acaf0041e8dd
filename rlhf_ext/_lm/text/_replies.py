"""Finds the assistant's parts of a conversation's text, from two renderings of the whole.

In the second, marks surround the text of every other turn. Between two such texts stand the
template's start of a reply, the reply, its ending, and the start of the next turn.
"""

import itertools
import re
from collections.abc import Sequence

from rlhf_ext._data import Turn, transcript, turn
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.text._chat import MARK, ChatTemplate, Options, common_start, without_listings

Span = tuple[int, int]
_EDGE = re.compile(rf"{MARK}(s|e\d+)z")


def is_learned(one: Turn) -> bool:
    return one["role"] == "assistant" and bool(one.get("weight"))


def plain_replies(turns: Sequence[Turn]) -> tuple[str, list[Span]]:
    """The text for a model with no template, and the spans of the replies that have a weight."""
    text, spans = "", []
    for at, one in enumerate(turns):
        text += ("\n\n" * bool(at) + f"{one['role']}:") * (len(turns) > 2)
        start, content = len(text), transcript([one])
        is_last = at == len(turns) - 1
        spaced = text[-1:].strip() and content[:1].strip() if is_last else len(turns) > 2
        text += " " * bool(spaced) + content
        spans += [(start, len(text))] * is_learned(one)
    return text, spans


def templated_replies(
    template: ChatTemplate, turns: Sequence[Turn], options: Options
) -> tuple[str, list[Span]]:
    """The template's text up to the last reply's ending, and the spans of those with a weight."""
    text = template.render(turns, options)
    if len(turns) == 2 and (asked := template.as_given(turns[0]["content"])):
        end = _end(template, text, len(asked), True)
        return text[:end], [(len(asked), end)]
    parts = _EDGE.split(template.render(list(itertools.starmap(_edged, enumerate(turns))), options))
    if "".join(parts[::2]) != text:
        raise UserValueError("the chat template rewrites the turns, so the replies cannot be found")
    starts = list(itertools.accumulate(map(len, parts[::2])))
    # The text after each turn's last mention, as some templates write the user's last turn twice.
    gaps = {int(edge[1:]): n for n, edge in enumerate(parts[1::2]) if edge != "s"}
    spans: list[Span] = []
    for is_reply, group in itertools.groupby(
        range(len(turns)), lambda i: turns[i]["role"] == "assistant"
    ):
        run = list(group)
        if not is_reply or not any(is_learned(turns[at]) for at in run):
            continue
        if (n := gaps.get(run[0] - 1)) is None:
            raise UserValueError("the chat template leaves out the turn before a reply")
        gap, is_last = parts[2 * n + 2], run[-1] == len(turns) - 1
        start = _start(template, gap, turns, run[0], options)
        pieces = _pieces(template, gap, start, _end(template, gap, start, is_last), len(run))
        if len(pieces) == len(run):
            pieces = [piece for piece, at in zip(pieces, run, strict=True) if is_learned(turns[at])]
        elif not all(is_learned(turns[at]) for at in run):
            raise UserValueError("the chat template joins replies of which only some are learned")
        spans += [(starts[n] + a, starts[n] + b) for a, b in pieces]
    return text[: spans[-1][1]], spans


def _edged(at: int, one: Turn) -> Turn:
    if one["role"] == "assistant":
        return one
    text, core = one["content"], one["content"].strip()
    before = text[: len(text) - len(text.lstrip())]
    return one | {"content": f"{before}{MARK}sz{core}{MARK}e{at}z{text[len(before + core) :]}"}


def _start(
    template: ChatTemplate, gap: str, turns: Sequence[Turn], at: int, options: Options
) -> int:
    """Where the reply `at` starts in `gap`: after as much as a prompt for it would have."""
    first = at
    while first and turns[first - 1]["role"] == "tool":
        first -= 1
    results = [one | {"content": MARK} for one in turns[first:at]]
    window = [turn("user", "a"), turns[first - 1], *results] if results else [turn("user", MARK)]
    asks = template.render(window, without_listings(options)).rpartition(MARK)[2]
    spaces = len(gap) - len(gap.lstrip()), len(asks) - len(asks.lstrip())
    skipped = spaces[0] - spaces[1] if results else gap.find(template.opening)
    if skipped < 0 and not results:
        raise UserValueError("the chat template starts a reply in a way that it does not ask for")
    return max(skipped, 0) + len(common_start(gap[max(skipped, 0) :], asks))


def _end(template: ChatTemplate, gap: str, start: int, is_last: bool) -> int:
    """Where the last ending in `gap` ends."""
    if is_last and not template.ending:
        return len(gap)
    if is_last and template.ending and gap.endswith(template.after_reply):
        return len(gap) - len(template.after_reply) + len(template.ending.text)
    if gap.endswith(template.before_user) and not is_last:  # The reply's own text is not searched.
        start = max(start, len(gap) - len(template.before_user))
    ends = [gap.rindex(name) + len(name) for name in template.terminators if name in gap[start:]]
    if ends or is_last:
        return max(ends, default=len(gap))
    if gap.endswith(template.before_user):
        return start
    raise UserValueError("the chat template ends a reply in a way that it shows nowhere else")


def _pieces(template: ChatTemplate, gap: str, start: int, end: int, count: int) -> list[Span]:
    """Splits `count` replies in a row where one ends and the next is started."""
    names = "|".join(map(re.escape, template.terminators))
    header = re.split(names, template.opening)[-1] if names else ""
    if count == 1 or not header.strip():
        return [(start, end)]
    joints = re.compile(rf"(?:{names})({re.escape(header)})").finditer(gap, start, end)
    edges = [start, *(edge for joint in joints for edge in joint.span(1)), end]
    return list(zip(edges[::2], edges[1::2], strict=True))
