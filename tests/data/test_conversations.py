"""Rows as people have them, read as prompts, as supervised examples and as labels."""

import json
import pickle
import warnings

import datasets
import pandas
import pytest

from rlhf_ext._data import RowReader, as_prompts, read_completions, read_prompts, turn, turns_of
from rlhf_ext.feedback._labels import comparisons_of, read_labels
from tests.feedback.helpers import as_text
from tests.train.toys import trainer_of

SYSTEM, ASKED, REPLY = turn("system", "Be 'brief'."), turn("user", "Add\nthese."), "7"
FIRST = [turn("user", "Hi"), turn("assistant", "Yes?")]
FUNCTION = {"name": "add", "arguments": {"a": 2}}
CALL = turn("assistant", "") | {"tool_calls": [{"type": "function", "function": FUNCTION}]}
RESULT = turn("tool", "7") | {"name": "add"}
TOOLS = [{"name": "add", "parameters": {"a": "int"}}, {"name": "now", "parameters": {"tz": "str"}}]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


def whole_turns(prompt):
    assert not prompt.unread
    return [{key: x for key, x in one.items() if key != "weight"} for one in turns_of(prompt)]


def texts(pairs):
    return [(prompt.text, reply.text) for prompt, reply in pairs]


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
        ({"turns": [ASKED["content"], "And then?"]}, [ASKED]),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "value": "Hi"}]}]}, FIRST[:1]),
        ({"prompt": [FIRST[0], FIRST[1] | {"role": "ai"}, ASKED]}, [*FIRST, ASKED]),
        ({"prompt": [FIRST[0], FIRST[1] | {"role": "ChatGPT"}, ASKED]}, [*FIRST, ASKED]),
        ({"prompt": [ASKED, CALL, RESULT]}, [ASKED, CALL, RESULT]),
        ({"conversations": sharegpt([SYSTEM, *FIRST, ASKED])}, [SYSTEM, *FIRST, ASKED]),
    ],
)
def test_a_row_is_the_same_conversation_to_every_reader(saved, row, turns):
    assert list(map(whole_turns, read_prompts(saved(row)))) == [turns]
    assert list(map(whole_turns, as_prompts([row]))) == [turns]
    ((prompt, completion),) = read_completions(saved(row | {"output": REPLY}), RowReader())
    assert (whole_turns(prompt), completion.text) == (turns, REPLY)
    (label,) = read_labels(saved(row | {"chosen": "the good cat", "rejected": "the cat"}), str)
    assert (whole_turns(label.prompt), label.responses) == (turns, ("the good cat", "the cat"))


@pytest.mark.parametrize(("name", "form"), [("messages", list), ("conversations", sharegpt)])
def test_a_whole_conversation_holds_its_replies(saved, name, form):
    path = saved({name: form([*FIRST, ASKED, turn("assistant", REPLY)])})
    assert list(map(whole_turns, read_prompts(path))) == [[*FIRST, ASKED]]
    ((prompt, reply),) = read_completions(path, RowReader())
    assert (turns_of(prompt)[1]["weight"], whole_turns(prompt), reply.text) == (
        1,
        [*FIRST, ASKED],
        REPLY,
    )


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
    path = saved({"problem": "2+2?", "chosen": "It is 4", "rejected": "It is 5"})
    with pytest.warns(UserWarning, match="not used: problem"):
        assert read_labels(path, str)[0].prompt.unread == ["problem"]
    assert read_labels(path, str, RowReader("problem"))[0].prompt.text == "2+2?"
    (prompt,) = read_prompts(saved({"instruction": "Add.", "input": "2 and 5"}), "instruction")
    assert prompt.text == "Add.\n\n2 and 5"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (FIRST, "ends with the assistant's turn"),
        ([ASKED, {"role": "assistant", "tool_calls": "f(1)"}], "must hold JSON objects"),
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
    assert [prompt.text for prompt in read_prompts(tmp_path / "b.txt")] == ["A cat."]


@pytest.mark.parametrize(("other", "best"), [("8.0", None), ('"8,0"', None), ("7.5", 0)])
def test_scores_are_compared_as_numbers(tmp_path, other, best):
    header = "prompt,chosen,rejected,score_chosen,score_rejected"
    (tmp_path / "l.csv").write_text(f"{header}\nIt is,good,grim,8,{other}")
    assert read_labels(tmp_path / "l.csv", str)[0].best == best


@pytest.mark.parametrize("form", [list, json.dumps, lambda tools: list(map(json.dumps, tools))])
def test_tools_and_keywords_are_handed_on(tmp_path, form):
    row = {"prompt": "a", "tools": form(TOOLS), "chat_template_kwargs": {"think": False}}
    table = datasets.Dataset.from_list([row])
    table.to_parquet(tmp_path / "p.parquet")
    table.save_to_disk(tmp_path / "saved")
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    found = [read_prompts(tmp_path / name) for name in ("p.parquet", "saved", "p.jsonl")]
    for (prompt,) in (*found, as_prompts(table)):
        assert prompt.options == {"tools": TOOLS, "think": False}
        assert not prompt.unused


def test_sharegpts_function_calls(saved):
    said = [("human", "Hi"), ("function_call", json.dumps(FUNCTION)), ("observation", "7")]
    (prompt,) = read_prompts(saved({"conversations": [{"from": r, "value": v} for r, v in said]}))
    assert turns_of(prompt) == [FIRST[0], CALL, turn("tool", "7")]


def test_openais_former_functions(saved):
    call = {"role": "assistant", "content": None, "function_call": FUNCTION}
    row = {"messages": [ASKED, call, RESULT | {"role": "function"}], "functions": TOOLS[:1]}
    found = [*read_prompts(saved(row)), *as_prompts([row])]
    found += [read_completions(saved(row | {"output": REPLY}), RowReader())[0][0]]
    found += [read_labels(saved(row | {"chosen": "a", "rejected": "b"}), str)[0].prompt]
    for prompt in found:
        assert whole_turns(prompt) == [ASKED, CALL, RESULT]
        assert prompt.options == {"tools": [{"type": "function", "function": TOOLS[0]}]}


def test_a_call_or_a_tool_in_both_of_openais_forms_counts_once():
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    turns = [ASKED, CALL | {"function_call": FUNCTION}, RESULT]
    (prompt,) = as_prompts([{"prompt": turns, "tools": tools[:1], "functions": TOOLS}])
    assert (turns_of(prompt), prompt.options) == ([ASKED, CALL, RESULT], {"tools": tools})


@pytest.mark.parametrize("level", ["arguments", "message", "cell"])
def test_a_null_in_json_is_kept_and_arrows_padding_is_not(tmp_path, level):
    function = {"name": "add", "arguments": {"a": None, "b": [{"c": None}]}}
    turns = [ASKED, turn("assistant", "") | {"tool_calls": [{"function": function}]}, RESULT]
    tools, text = [{"name": "add", "default": None}], datasets.Value("string")
    call = {"id": text, "function": {"name": text, "arguments": datasets.Json()}}
    message = {"role": text, "content": text, "name": text, "tool_calls": datasets.List(call)}
    kind = {
        "arguments": datasets.List(message),
        "message": datasets.List(datasets.Json()),
        "cell": datasets.Json(),
    }[level]
    features = datasets.Features({"prompt": kind, "tools": datasets.List(datasets.Json())})
    table = datasets.Dataset.from_list([{"prompt": turns, "tools": tools}], features)
    table.to_parquet(tmp_path / "p.parquet")
    table.save_to_disk(tmp_path / "saved")
    found = [read_prompts(tmp_path / name) for name in ("p.parquet", "saved")]
    for (prompt,) in (*found, as_prompts(table)):
        assert (turns_of(prompt), prompt.options) == (turns, {"tools": tools})
    assert turns_of(as_prompts(table["prompt"])[0]) == turns


@pytest.mark.parametrize("name", ["weight", "loss_weight", "sample_weight"])
def test_a_row_with_a_weight_of_0_is_not_learned(saved, name):
    path = saved(*({"prompt": "a", "completion": str(x), name: x} for x in (0.0, 1.0)))
    with pytest.warns(UserWarning, match="not to be learned are left out: 1"):
        ((prompt, reply),) = read_completions(path, RowReader())
    assert (reply.text, prompt.unused) == ("1.0", [])
    assert len(read_completions(path, RowReader(), learn_all=True)) == 2


def test_a_rows_weight_as_a_spreadsheet_writes_it(tmp_path):
    (path := tmp_path / "d.csv").write_text("Prompt;Completion;Loss Weight\na;b;0,0\na;c;1,0")
    with pytest.warns(UserWarning, match="not to be learned are left out: 1"):
        assert texts(read_completions(path, RowReader())) == [("a", "c")]


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ({"mask": True}, "mask does not say clearly"),
        ({"mask": 0}, "mask does not say clearly"),
        ({"train_detail": [{"begin_offset": 1}]}, "train_detail does not say clearly"),
        ({"loss_weight": 0.5}, "loss_weight must be 0 or 1, got 0.5"),
    ],
)
def test_a_weight_that_is_not_clearly_0_or_1_is_refused(saved, field, words):
    path = saved({"messages": [ASKED, FIRST[1] | field]})
    with pytest.raises(ValueError, match=words):
        read_completions(path, RowReader())
    assert len(read_completions(path, RowReader(), learn_all=True)) == 1


def test_replies_that_are_not_to_be_learned(saved):
    rows = [
        {"prompt": "a", "completion": text, "label": text == "good"} for text in ("good", "bad")
    ]
    with pytest.warns(UserWarning, match="not to be learned are left out: 1"):
        assert texts(read_completions(saved(*rows), RowReader())) == [("a", "good")]
    assert len(read_completions(saved(*rows), RowReader(), learn_all=True)) == 2
    turns = [*FIRST, ASKED, turn("assistant", REPLY) | {"weight": 0}]
    assert texts(read_completions(saved({"messages": turns}), RowReader())) == [("Hi", "Yes?")]
    with pytest.raises(ValueError, match=r"weight must be 0 or 1, got 0\.5"):
        read_completions(saved({"messages": [ASKED, FIRST[1] | {"weight": 0.5}]}), RowReader())


def test_labels_as_messages_of_parts(saved):
    def side(text):
        return [{"role": "assistant", "content": [{"type": "text", "value": text}]}]

    row = {"prompt": "a", "chosen_messages": side("good"), "rejected_messages": side("bad")}
    assert as_text(read_labels(saved(row), str)[0]).responses == ("good", "bad")


def test_a_prompt_is_cut_from_replies_only_if_all_repeat_it(saved):
    hello = {"prompt": "Hello", "chosen": "Hello there", "rejected": "Hello you"}
    path = saved(hello, {"prompt": "Hi", "chosen": "a", "rejected": "b"})
    assert read_labels(path, str)[0].responses == ("Hello there", "Hello you")
    assert read_labels(saved(hello, hello), str)[0].responses == (" there", " you")


def test_a_score_that_is_no_number_is_no_tie(tmp_path):
    header = "prompt,chosen,rejected,score_chosen,score_rejected"
    (tmp_path / "l.csv").write_text(f"{header}\nIt is,good,grim,NA,NA\nIt is,a,b,2,1")
    with pytest.warns(UserWarning, match="no number are left out: 1, the first at .*line 2"):
        comparisons, counts = comparisons_of(read_labels(tmp_path / "l.csv", str))
    assert (len(comparisons), counts["ties"], counts["unscored"]) == (1, 0, 1)


def test_replies_that_differ_only_in_their_reasoning_are_compared(saved):
    sides = {side: [FIRST[0], FIRST[1] | {"thinking": side}] for side in ("chosen", "rejected")}
    (comparison,), _ = comparisons_of(read_labels(saved(sides), str))
    assert [turns_of(text)[0]["thinking"] for text in comparison.responses] == list(sides)


@pytest.mark.parametrize("labels", [(False, None), (0, 1)])
def test_a_label_that_may_or_may_not_forbid_learning_is_refused(saved, labels):
    path = saved(*({"prompt": "a", "completion": "b", "label": label} for label in labels))
    with pytest.raises(ValueError, match="label must be true or false"):
        read_completions(path, RowReader())


def test_a_completion_that_repeats_its_prompt(saved):
    ((prompt, reply),) = read_completions(saved({"prompt": "Hi", "completion": FIRST}), RowReader())
    assert (whole_turns(prompt), reply.text) == (FIRST[:1], "Yes?")


def test_replies_that_share_only_the_systems_turn_keep_their_question(saved):
    sides = {side: [SYSTEM, turn("assistant", side)] for side in ("chosen", "rejected")}
    (label,) = read_labels(saved({"question": ASKED["content"], **sides}), str)
    assert (whole_turns(label.prompt), as_text(label).responses) == ([SYSTEM, ASKED], tuple(sides))


def test_a_prompt_from_a_batch_or_a_rollout_keeps_its_row():
    seen = []

    def reward(prompts, responses, answer):
        seen.append((prompts, answer))
        return [0.0] * len(responses)

    turns = [turn("user", "the"), turn("assistant", "a"), turn("user", "cat")]
    trainer = trainer_of(reward=reward, batch_size=1, max_response_tokens=2)
    rollout = trainer.rollout(next(trainer.batches([{"prompt": turns, "answer": 7}])))
    assert json.dumps(rollout.prompts) == json.dumps(["user: the\n\nassistant: a\n\nuser: cat"])
    trainer.rollout(pickle.loads(pickle.dumps(rollout.prompts)))
    assert seen == [([turns], [7])] * 2
