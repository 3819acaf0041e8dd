import gzip
import itertools
import json
import textwrap

import pytest

from rlhf_ext._data import OPENINGS, _prose, read_prompts, shuffled, text_of
from rlhf_ext._lm import prompt_reader
from rlhf_ext._settings import PromptSource
from tests.train import toys

ONE, TWO = WANTED = ["The café was", 'I said, "no"; twice']
QUOTED = '"I said, ""no""; twice"'
ROWS = [{"id": 1, "Prompt": ONE}, {"id": 2, "Prompt": TWO}]
LINES = "\n".join(map(json.dumps, ROWS))


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [prompt.text for prompt in read_prompts(tmp_path / name, **options)]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", f"\n  {ONE} \n\n \t\n{TWO}\n\n"),
        ("p", f"Prompts:\n{ONE}\n{TWO}"),
        ("p.jsonl", LINES),
        ("p.JSONL", f"\n{json.dumps(ONE)}\n\n{json.dumps(TWO)}\n"),
        (
            "p.jsonl",
            "\n".join(json.dumps({"prompt": [{"role": "user", "content": p}]}) for p in WANTED),
        ),
        ("p.json", LINES),
        ("p.json", json.dumps(ROWS, indent=2)),
        ("p.json", json.dumps(WANTED)),
        ("p.json", json.dumps({"name": "mine", "data": ROWS})),
        ("p.json", json.dumps({"prompts": WANTED})),
        ("p.json", json.dumps({"prompts": ROWS})),
        ("p.json", json.dumps({"id": {"0": 1, "1": 2}, "prompt": {"0": ONE, "1": TWO}})),
        ("p.csv", f"id,prompt\n1,{ONE}\n2,{QUOTED}\n"),
        ("p.csv", f"id, prompt\n1, {ONE}\n2, {QUOTED}\n"),
        ("p.csv", f"sep=;\nID; PROMPT ;\n\n1;{ONE};\n;;\n2;{QUOTED}"),
        ("p.csv", f"My prompts, 2026\n\ntext,prompt\nx,{ONE}\ntext,prompt\ny,{QUOTED}"),
        ("p.csv", f"Prompts,\n,\nid,prompt\n1,{ONE}\n2,{QUOTED}"),
        ("p.csv", f"Prompts\nprompt\n{ONE}\n{QUOTED}"),
        ("p.csv", f",text\n0,{ONE}\n1,{QUOTED}"),
        ("p.csv", f"Prompts\nexported 2024\nid,prompt\n1,{ONE}\n2,{QUOTED}"),
        ("p.csv", f"Question;2024\nid;prompt\n1;{ONE}\n2;{QUOTED}"),
        ("p.csv", f"text,type\n{ONE},prompt\n{QUOTED},query"),
        ("p.csv", f"Question\n{ONE}\n{TWO}"),
        ("p.csv", f"Details,,Values\nid,question,kind\n1,{ONE},a\n2,{QUOTED},b"),
        ("p.csv", f"Exported by,Ann\nid,prompt,kind\n1,{ONE},a\n2,{QUOTED},b"),
        ("p.csv", f"My data, version two\nprompt\n{ONE}\n{TWO}"),
        ("p.json", json.dumps({"text": "About", "data": [{"question": p} for p in WANTED]})),
        ("p.jsonl", "\n".join(json.dumps({"prompt": p, "tools": "null"}) for p in WANTED)),
        ("p.tsv", f"prompt\tid\n{ONE}\t1\n{TWO}\t2"),
        ("p.tsv", f"prompt\tid\n{ONE}\t1\n{QUOTED}\t2"),
        ("p.tsv", f'prompt\tnote\n{ONE}\t"So" it is\n{TWO}\t'),
    ],
)
def test_files_as_people_keep_them(tmp_path, name, content, mark, ending):
    data = (mark + content.replace("\n", ending)).encode()
    assert read(tmp_path, name, data) == WANTED
    assert read(tmp_path, name + ".gz", gzip.compress(data)) == WANTED


def test_what_a_cell_may_hold(tmp_path):
    assert read(tmp_path, "p.csv", 'prompt,n\r\n"a\r\nb\u2028c",1\r\n007,2') == [
        "a\nb\u2028c",
        "007",
    ]
    assert read(tmp_path, "p.csv", "prompt\n" + "a" * 200_000) == ["a" * 200_000]
    assert read(tmp_path, "p.jsonl", '{"prompt": "Q: a\\nA: "}') == ["Q: a\nA: "]
    assert read(tmp_path, "p.csv", "text\nlate\nprompt\nslow") == ["late", "prompt", "slow"]
    assert read(tmp_path, "p.csv", "prompt,Post\na,b", column="post") == ["b"]
    with pytest.warns(UserWarning, match=r"left out: 1, the first at .*line 2"):
        assert read(tmp_path, "p.csv", "id,prompt\n1, \n2,a") == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", " \n\n", "holds no prompts"),
        ("p.csv", "", "holds no prompts"),
        ("p.json", "[]", "holds no prompts"),
        ("p.txt", "one\ncafé".encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        ("p.txt", "one".encode("utf-16"), "not UTF-8"),
        ("p.txt", "one".encode("utf-16-le"), "NUL bytes"),
        ("p.txt.gz", gzip.compress(b"one", mtime=0)[:-4], "not a whole gzip file"),
        ("p.txt", "\n" + LINES, "line 2: this looks like a table"),
        ("p.txt", "id,prompt\n1,a", "line 1: this looks like a table"),
        ("p.txt", '{"text": "a"}', "line 1: this looks like a table"),
        ("p.txt", "Prompt\tMy label\na\tb", "line 1: this looks like a table"),
        ("p.csv", "sentence,type\nIt is,fact\nWhy,question\nSo,fact", "line 1: expected a header"),
        ("p.tsv", 'id\tprompt\n1\t"Stop\n2\tIt is 12"', "line 2: a quote runs on"),
        ("p.jsonl", '{"sentence": "x", "tags": ["a", "b"]}', "cannot tell which"),
        ("p.csv", "\nThe cat\nThe dog", "line 2: expected a header"),
        ("p.csv", "text,question\na,b", "line 2: cannot tell which of the columns text, question"),
        ("p.csv", "prompt,PROMPT\na,b", "line 1: two columns are named prompt"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,Well, no', "line 4: 3 cells under a header of 2"),
        ("p.csv", 'id,prompt\n1,a\n2,"b\n3,c', "line 3: a quote is not closed"),
        ("p.jsonl", LINES + '\n{"prompt": "a', "line 3: not valid JSON"),
        ("p.jsonl", LINES + '\n\n{"id": 3}', "line 4: there is no prompt"),
        ("p.jsonl", '{"post": "a"}', "line 1: cannot tell which of the columns post"),
        ("p.json", '[\n"a",\n7]', "item 2: a prompt must be text"),
        ("p.csv", ",kind,body\n0,note,a cat\n1,text,a dog is here.", "line 1: .*',kind,body'"),
        ("p.csv", "Kind (new),body\nnote,a cat\ntext,a dog.", "line 1: expected a header"),
        ("p.txt", "problem,answer\n1 + 1,2", "line 1: this looks like a table"),
        ("p.txt", "sentence\tmood\nIt is, so\tgood", "line 1: this looks like a table"),
        ("p.txt", "Problem Statement,Answer\n1 + 1,2", "line 1: this looks like a table"),
        ("p.txt", "question, final-solution\n1 + 1, 2", "line 1: this looks like a table"),
        ("p.xlsx", b"PK\x03\x04\xff", "save it as CSV"),
        ("p.jsonl", '{"prompt": "\\ud83d"}', "line 1: prompt holds half of a Unicode character"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content)


def test_what_stands_beside_a_list_holds_for_all_its_rows(tmp_path):
    for rows in (WANTED, ROWS):
        first, _ = read(tmp_path, "p.json", json.dumps({"system": "Be brief", "prompts": rows}))
        assert first == f"system: Be brief\n\nuser: {ONE}"


def test_lines_with_commas_are_no_table(tmp_path):
    assert len(read(tmp_path, "p.txt", "Yesterday, I\nToday, we\nSo,")) == 3


def test_sentences():
    parts = ['"Is Mr. J. Doe in?" she asked.', "Not I.", "(He was, e.g. On time!)", "So... it goes"]
    assert _prose.sentences("  ".join(parts)) == parts


def test_a_book(tmp_path):
    told = [f"Day {n} came, and {'the cat ' * (1 + n % 9)}slept." for n in range(90)]
    parts = (textwrap.fill(" ".join(told[n : n + 9]), 70) for n in range(0, 90, 9))
    (path := tmp_path / "book.txt").write_text("Chapter 1\n\n" + "\n\n".join(parts))

    def prompts(preset=None, **settings):
        source = PromptSource(prompts=str(path), book_min_tokens=16, book_max_tokens=24, **settings)
        return list(map(text_of, prompt_reader(source, preset)(toys.tokenizer())))

    with pytest.raises(ValueError, match=r"line \d: the sentence runs on .* Pass --book"):
        prompts()
    assert prompts(book=False)[0] == "Chapter 1"
    passages = prompts(book=True)
    assert passages == prompts("sentiment")
    assert all(16 <= len(text.split()) <= 24 and text in " ".join(told) for text in passages)
    used = [told.index(sentence) for text in passages for sentence in _prose.sentences(text)]
    assert used == sorted(set(used))
    assert len(used) > 60


def test_the_openings():
    openings = [prompt.text for prompt in read_prompts(OPENINGS)]
    assert len(set(openings)) == len(openings) == 300


def test_the_order_can_be_taken_up_anywhere():
    order = list(itertools.islice(shuffled("abcde", 0), 20))
    assert sorted(order[:5]) == sorted(order[5:10]) == list("abcde")
    assert order[:5] != order[5:10]
    assert list(itertools.islice(shuffled("abcde", 0, 7), 13)) == order[7:]


def test_a_table_in_a_code_fence_is_refused(tmp_path):
    (path := tmp_path / "prompts.csv").write_text("```csv\nprompt\nHello\n```\n")
    with pytest.raises(ValueError, match="inside a Markdown code fence"):
        read_prompts(path)
