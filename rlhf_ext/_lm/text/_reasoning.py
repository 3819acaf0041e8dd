"""Splits a conversation for a chat template that drops the reasoning of earlier replies."""

from collections.abc import Callable, Sequence

from rlhf_ext._data import Turn


def reply_groups(
    learned: Sequence[int], dropped: Callable[[int], set[tuple[int, str]]]
) -> list[list[int]]:
    """Groups the replies to learn into examples, in order. An example ends with its last reply.

    A reply joins a later reply's example if it loses nothing by that: neither its own reasoning,
    nor any that the model would see while it writes the reply.

    Args:
        learned: the indices of the turns to learn, ascending.
        dropped: given a reply's index, gives the turn and the field of all the reasoning that the
            template drops from the conversation that ends there.
    """
    groups, left = list[list[int]](), list(learned)
    while left:
        *earlier, last = left
        lost = dropped(last) if earlier else set()
        left = []
        for reply in earlier:
            up_to_reply = {(at, key) for at, key in lost if at <= reply}
            if up_to_reply and not up_to_reply <= dropped(reply):
                left.append(reply)
        groups.append([reply for reply in earlier if reply not in left] + [last])
    return groups[::-1]


def learning_only(turns: Sequence[Turn], group: Sequence[int]) -> list[Turn]:
    """The turns up to the group's last reply. Replies outside the group get a weight of 0."""
    return [
        one | {"weight": int(at in group)} if one["role"] == "assistant" else one
        for at, one in enumerate(turns[: group[-1] + 1])
    ]
