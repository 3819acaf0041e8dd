"""Rows as people have them, read as prompts, as supervised examples and as labels."""

import json
import warnings

import pandas
import pytest

from rlhf_ext._data import as_prompts, read_completions, read_prompts, turn, turns_of
from rlhf_ext.feedback._labels import read_labels
from tests.train.toys import trainer_of

SYSTEM, ASKED, REPLY = turn("system", "Be 'brief'."), turn("user", "Add\nthese."), "7"
FIRST = [turn("user", "Hi"), turn("assistant", "Yes?")]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


def whole_turns(prompt):
    assert not prompt.unread
    return turns_of(prompt)


def sharegpt(turns):
    return [{"from": SHAREGPT[one["role"]], "value": one["content"]} for one in turns]


@pytest.fixture(params=["jsonl", "parquet", "csv", "csv of parquet"])
def saved(request, tmp_path):
    def save(*rows):
        path, table = tmp_path / f"rows.{request.param.split()[0]}", pandas.DataFrame(rows)
        if request.param == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif request.param == "parquet":
            table.to_parquet(path)
        else:
            if request.param != "csv":  # Lists are then NumPy's, which prints them without commas.
                table.to_parquet(tmp_path / "first.parquet")
                table = pandas.read_parquet(tmp_path / "first.parquet")
            table.to_csv(path)
        return path

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield save


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        (
            {"instruction": "Add these.", "input": "2 and 5"},
            [turn("user", "Add these.\n\n2 and 5")],
        ),
        ({"instruction": "Add.", "input": ""}, [turn("user", "Add.")]),
        ({"instruction": "Who?", "context": "A cat."}, [turn("user", "Who?\n\nA cat.")]),
        ({"system": SYSTEM["content"], "question": ASKED["content"]}, [SYSTEM, ASKED]),
        ({"prompt": [SYSTEM, ASKED]}, [SYSTEM, ASKED]),
        ({"messages": [*FIRST, ASKED]}, [*FIRST, ASKED]),
        ({"conversations": sharegpt([SYSTEM, *FIRST, ASKED])}, [SYSTEM, *FIRST, ASKED]),
    ],
)
def test_a_row_is_the_same_conversation_to_every_reader(saved, row, turns):
    assert list(map(whole_turns, read_prompts(saved(row)))) == [turns]
    assert list(map(whole_turns, as_prompts([row]))) == [turns]
    ((prompt, completion),) = read_completions(saved(row | {"output": REPLY}), None, None)
    assert (whole_turns(prompt), completion) == (turns, REPLY)
    (label,) = read_labels(saved(row | {"chosen": "the good cat", "rejected": "the cat"}), str)
    assert (whole_turns(label.prompt), label.responses) == (turns, ("the good cat", "the cat"))


@pytest.mark.parametrize(("name", "form"), [("messages", list), ("conversations", sharegpt)])
def test_a_whole_conversation_holds_its_replies(saved, name, form):
    path = saved({name: form([*FIRST, ASKED, turn("assistant", REPLY)])})
    assert list(map(whole_turns, read_prompts(path))) == [[*FIRST, ASKED]]
    pairs = [(whole_turns(prompt), reply) for prompt, reply in read_completions(path, None, None)]
    assert pairs == [(FIRST[:1], "Yes?"), ([*FIRST, ASKED], REPLY)]


def test_verls_rows_keep_their_answers(saved):
    rule = {"style": "rule", "ground_truth": "7"}
    (prompt,) = read_prompts(saved({"prompt": [SYSTEM, ASKED], "reward_model": rule}))
    assert prompt.given == [SYSTEM, ASKED]
    assert prompt.columns["reward_model"] == rule


def test_a_column_that_seems_part_of_the_prompt_is_not_dropped_without_a_word(saved):
    rows = {"prompt": "a", "context": ""}, {"prompt": "Who?", "context": "A cat."}
    assert [list(p.unread) for p in read_prompts(saved(*rows))] == [[], ["context"]]
    with pytest.raises(ValueError, match="prompt 1: the model would not see the column context"):
        trainer_of().rollout(rows)
    assert trainer_of(strict=False).rollout(rows).prompts == ["a", "Who?"]
    with pytest.warns(UserWarning, match="Labels with no prompt"):
        (label,) = read_labels(saved({"problem": "Who is?", "chosen": "a", "rejected": "b"}), str)
    assert label.prompt.unread == ["problem"]
    (prompt,) = read_prompts(saved({"instruction": "Add.", "input": "2 and 5"}), "instruction")
    assert prompt == "Add.\n\n2 and 5"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (FIRST, "ends with the assistant's turn"),
        ([ASKED, {"role": "assistant", "content": None, "tool_calls": [{}]}], "a tool call"),
        ([{"role": "user", "content": [{"type": "image"}]}], "a part of type image"),
        ([SYSTEM, {"role": "user"}], "needs a role and a content"),
    ],
)
def test_what_is_not_a_conversation_of_text_is_refused(prompt, message):
    with pytest.raises(ValueError, match=f"prompt 1.* {message}"):
        as_prompts(["a", prompt])


def test_a_damaged_parquet_file_is_refused_by_name(tmp_path):
    pandas.DataFrame({"prompt": ["a"]}).to_parquet(path := tmp_path / "p.parquet")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"p\.parquet"):
        read_prompts(path)


def test_a_gutenberg_book_loses_its_licence(tmp_path):
    marks = (f"*** {mark} OF THE PROJECT GUTENBERG EBOOK CATS ***" for mark in ("START", "END"))
    (tmp_path / "b.txt").write_text("Title: Cats.\n{}\nA cat.\n{}\nThe licence.".format(*marks))
    assert read_prompts(tmp_path / "b.txt") == ["A cat."]


@pytest.mark.parametrize(("other", "best"), [("8.0", None), ('"8,0"', None), ("7.5", 0)])
def test_scores_are_compared_as_numbers(tmp_path, other, best):
    header = "prompt,chosen,rejected,score_chosen,score_rejected"
    (tmp_path / "l.csv").write_text(f"{header}\nIt is,good,grim,8,{other}")
    assert read_labels(tmp_path / "l.csv", str)[0].best == best
