"""Responses are marked so that they can be told apart, and no text is lost on the way."""

import random

import pytest

from rlhf_ext._data import blocks_of, side_by_side, unsigned_zeros


def test_the_pieces_make_up_the_text():
    chance = random.Random(0)
    for _ in range(200):
        start = chance.choice(["", "word " * 20])
        texts = [start + "".join(chance.choices("a ]\n\t\u200b\xa0", k=3)) for _ in range(4)]
        marked = side_by_side(texts)
        assert ["".join(text for _, text in one["pieces"]) for one in marked] == texts
        for at, one in enumerate(marked):
            assert (one["same_as"] is None) == (texts[at] not in texts[:at])


def test_spaces_are_marked_only_where_nothing_else_differs():
    first, second, third = (one["pieces"] for one in side_by_side(["a b\n", "a\tb\u200b", "a c"]))
    assert [kind for kind, _ in first + second] == [
        "",
        "space",
        "",
        "newline",
        "",
        "tab",
        "",
        "hidden",
    ]
    assert third == [("", "a c")]


@pytest.mark.parametrize(
    ("turn", "parts"),
    [
        ({"content": ""}, [("text", "")]),
        ({"content": "a\n\tb", "weight": 1}, [("code", "a\n\tb")]),
        ({"content": "a", "refusal": {"why": 1}}, [("aside", '{"why": 1}'), ("text", "a")]),
        (
            {"content": "", "tool_calls": [{"name": "f", "arguments": '{"a":1}'}]},
            [("call", 'f({"a":1})')],
        ),
        ({"content": "", "tool_calls": [{"odd": 1}]}, [("call", '{"odd": 1}')]),
    ],
)
def test_all_of_a_turn_is_shown(turn, parts):
    (block,) = blocks_of([{"role": "assistant", **turn}])
    assert [(part["kind"], part["text"]) for part in block["parts"]] == parts


def test_only_a_zero_loses_its_sign():
    assert (
        unsigned_zeros("-0.00, +0.0, -0%, -0.04, -10, is -0.00.")
        == "0.00, 0.0, 0%, -0.04, -10, is 0.00."
    )
