import csv
import gzip
import io
import json

import pytest

from rlhf_ext.feedback._labels import Comparison, Label, comparisons_of, read_labels
from tests.feedback.helpers import as_text


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(map(as_text, read_labels(tmp_path / name, lambda ids: "".join(map(chr, ids)))))


def sheet(rows, delimiter, cell=str):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerows([["My labels"], [], [name.upper() for name in rows[0]]])
    writer.writerows(
        [value if isinstance(value, str) else cell(value) for value in row.values()] for row in rows
    )
    return "\ufeff" + text.getvalue()


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


HH = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Well?\n\nAssistant:"
PAIR = Label("It is", (" good", " grim"), 0)
ANSWERS = Label("Well?", ("Yes", "No"), 0)
ROWS = [
    ({"prompt": "It is", "chosen": " good", "rejected": " grim"}, PAIR),
    ({"chosen": "It is good", "rejected": "It is grim"}, PAIR),
    ({"input": "It is", "chosen": " good", "rejected": " grim"}, PAIR),
    ({"prompt": "No", "chosen": "None", "rejected": "Not"}, Label("No", ("None", "Not"), 0)),
    ({"prompt": "It is", "chosen": "It is good", "rejected": "It is grim"}, PAIR),
    ({"chosen": HH + " I am", "rejected": HH + " I was"}, Label(HH, (" I am", " I was"), 0)),
    ({"chosen": turns("Well?", "Yes"), "rejected": turns("Well?", "No")}, ANSWERS),
    (
        {"prompt": "Well?", "chosen": turns("Well?", "Yes"), "rejected": turns("Well?", "No")},
        ANSWERS,
    ),
    (
        {"prompt": turns("Well?"), "chosen": turns("", "Yes")[1:], "rejected": turns("", "No")[1:]},
        ANSWERS,
    ),
    (
        {"chosen": turns("a", "b", "c", "d"), "rejected": turns("a", "b", "c", "e")},
        Label("user: a\n\nassistant: b\n\nuser: c", ("d", "e"), 0),
    ),
    (
        {"prompt": "p", "chosen": "a", "rejected": "b", "score_chosen": 7.0, "score_rejected": 7.0},
        Label("p", ("a", "b"), None),
    ),
    (
        {"query": [113, 50259], **{f"sample{i}": [97 + i, 50259] for i in range(4)}, "best": 2},
        Label("q", tuple("abcd"), 2),
    ),
    (
        {"format": 1, "prompt": "p", "responses": ['a, "b"\n', ""], "best": 1, "kind": "person"},
        Label("p", ('a, "b"\n', ""), 1, "person"),
    ),
    ({"prompt": "p", "responses": ["a", "b"], "best": "Tie"}, Label("p", ("a", "b"), None)),
    ({"prompt": "p", "sample0": "a", "sample1": "b", "best": 1.0}, Label("p", ("a", "b"), 1)),
]


@pytest.mark.parametrize(("row", "label"), ROWS)
def test_every_form_in_every_kind_of_file(tmp_path, row, label):
    for name, content in {
        "l.json": json.dumps([row, row], indent=1),
        "l.jsonl": f"{json.dumps(row)}\r\n\r\n" * 2,
        "l.jsonl.gz": gzip.compress(f"{json.dumps(row)}\n".encode() * 2),
        "columns.json": json.dumps({name: {"0": cell, "1": cell} for name, cell in row.items()}),
        "l.csv": sheet([row, row], ";"),
        "numpy.csv": sheet([row, row], ",", lambda cell: str(cell).replace("}, {", "}\n {")),
        "l.tsv": sheet([row, row], "\t", json.dumps),
    }.items():
        assert read(tmp_path, name, content) == [label, label], name
    assert read(tmp_path, "one.json", json.dumps(row)) == [label]


GOOD = {"prompt": "p", "responses": ["a", "b"], "best": 0}
PAPER = {"query": [97], "sample0": [97], "sample1": [98], "sample2": [99], "best": 0}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        *((GOOD | {"best": best}, "best must be from 0 to 1") for best in (2, -1, 0.5, True, "b")),
        (GOOD | {"best": None}, "best is missing"),
        (GOOD | {"responses": ["a"]}, "a label needs at least two"),
        (GOOD | {"responses": ["a", None]}, "each response must be text"),
        (GOOD | {"format": 2}, "format version 2"),
        (PAPER | {"sample1": None}, "sample1 is missing"),
        (PAPER | {"sample1": [60000]}, "sample1 must hold GPT-2's token ids, got 60000"),
        ({"prompt": "", "chosen": "a", "rejected": "b"}, "prompt is missing"),
        ({"prompt": "p", "chosen": "a"}, "rejected is missing"),
        ({"prompt": "p", "chosen": " ", "rejected": "b"}, "chosen is missing"),
        ({"chosen": "a", "rejected": turns("b")}, "must both be text"),
        ({"prompt": "p"}, "expected chosen and rejected"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(tmp_path, row, message):
    with pytest.raises(ValueError, match=f"l.jsonl, line 3.*{message}"):
        read(tmp_path, "l.jsonl", f"{json.dumps(GOOD)}\n\n{json.dumps(row)}\n")


@pytest.mark.parametrize("column", ["prompt", "question"])
def test_a_label_with_no_prompt_among_labels_that_have_one(tmp_path, column):
    def after(row):
        rows = row, {column: "p", "chosen": "a", "rejected": "b"}
        return read(tmp_path, "l.jsonl", "\n".join(map(json.dumps, rows)))[0]

    for sides in [("Yes", "No"), ("It is good", "It is grim"), (turns("", "a")[1:],) * 2]:
        with pytest.raises(ValueError, match="line 1: prompt is missing"):
            after(dict(zip(("chosen", "rejected"), sides, strict=True)))
    # These hold their prompts, beyond doubt.
    assert after({"chosen": HH + " a", "rejected": HH + " b"}).prompt == HH
    assert after({"chosen": turns("Well?", "Yes"), "rejected": turns("Well?", "No")}) == ANSWERS


def test_lines_are_counted_through_cells_and_arrays(tmp_path):
    with pytest.raises(ValueError, match="line 4: rejected is missing"):
        read(tmp_path, "l.csv", 'prompt,chosen,rejected\n"a\nb",c,d\ne,f\n')
    with pytest.raises(ValueError, match="item 2: best must"):
        read(tmp_path, "l.json", f"[\n{json.dumps(PAPER)},\n{json.dumps(PAPER | {'best': 3})}\n]")


def test_a_paper_row_that_lacks_its_last_sample(tmp_path):
    with pytest.raises(ValueError, match="item 1: sample3 is missing"):
        read(tmp_path, "l.json", json.dumps([PAPER, PAPER | {"sample3": [97]}]))


def test_ties_identical_responses_and_repeats():
    labels = [
        Label("p", ("a", "b"), None),
        Label("p", ("a", "a", "a", "a"), 2, "person"),
        Label("p", ("b", "a", "b", "c"), 2, "mock"),
        Label("p", ("c", "b", "a"), 0, "mock"),
    ]
    comparisons, counts = comparisons_of(labels)
    assert comparisons == [Comparison("p", ("a", "b", "c"), (0, 0.5, 0.5))]
    kinds = {"unknown": 1, "person": 1, "mock": 2}
    assert counts == {
        "labels": 4,
        "kinds": kinds,
        "ties": 1,
        "unscored": 0,
        "identical": 1,
        "partly_identical": 1,
        "repeats": 1,
    }
