import random

import pytest
import torch

from rlhf_ext import hf
from rlhf_ext._lm import padded


def split(rows, max_tokens, side="left"):
    parts = hf.micro_batches(*padded(rows, torch.device("cpu"), side), max_tokens=max_tokens)
    return [part.tolist() for part in parts]


def prefixes(rows):
    return len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})


@pytest.mark.parametrize("seed", range(30))
def test_each_row_is_in_one_part_that_fits(seed):
    draw = random.Random(seed)
    rows = [draw.choices([0, 1], [9, 1], k=draw.randrange(25)) for _ in range(draw.randint(1, 30))]
    most = draw.randint(1, 90)
    parts = split(rows, most, draw.choice(["left", "right"]))
    assert sorted(row for part in parts for row in part) == list(range(len(rows)))
    assert all(len(part) == 1 or prefixes([rows[i] for i in part]) <= most for part in parts)
    assert len(parts) == 1 or prefixes(rows) > most


def test_scattered_groups_come_together_and_their_prompts_count_once():
    rows = [[1, 2] + [10 + row % 4] * 20 + [row] * 5 for row in range(16)]
    assert sorted(split(rows, 42)) == [list(range(first, 16, 4)) for first in range(4)]
    assert sorted(map(len, split(rows, 82))) == [8, 8]


def test_rows_that_share_nothing_are_packed_and_a_long_one_goes_alone():
    rows = [[row] * length for row, length in enumerate([7, 6, 30, 3, 4])]
    assert sorted(split(rows, 10)) == [[0, 3], [1, 4], [2]]


def test_a_group_that_must_be_split_takes_the_fewest_parts():
    rows = [[1] * 50 + [row // 3, row] for row in range(8)]  # Threes share one more token.
    assert list(map(len, hf.batches_of_rows(rows, 4))) == [4, 4]


def test_a_limit_on_rows_keeps_groups_together_and_joins_similar_lengths():
    rows = [[1] * 5, [2], [2] * 2, [1] * 6, [3] * 9]
    assert hf.batches_of_rows(rows, 3) == [[1, 2], [0, 3, 4]]


def test_no_rows_and_no_columns():
    assert hf.micro_batches(torch.ones(0, 4).long(), max_tokens=5) == []
    assert [x.tolist() for x in hf.micro_batches(torch.ones(2, 0).long(), max_tokens=5)] == [[0, 1]]


@pytest.mark.parametrize("most", [0, -1, 2.5, None])
def test_a_bad_limit(most):
    with pytest.raises((TypeError, ValueError), match="max_tokens"):
        split([[1]], most)
