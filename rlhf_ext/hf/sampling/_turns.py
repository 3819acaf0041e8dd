"""Responses of several turns: when a reply ends, its row pauses until the caller answers it."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol


class Answer(NamedTuple):
    """The tokens that a row reads after its reply, such as a tool's result in its template."""

    ids: list[int]
    is_last: bool  # No reply may follow, so the response is cut off after these.


class Turns(Protocol):
    """What answers the rows' replies."""

    def on_reply(self, row: int, ids: list[int]) -> bool:
        """Takes a reply that has just ended. Returns whether `answers` will have more to say."""

    def answers(self) -> Mapping[int, Answer | None]:
        """Waits for the answers to one or more paused rows. None ends a row's response.

        It is called only when no row has anything left to draw.
        """
