"""Resuming a run of an earlier release, whose data may read differently today."""

import re
import shutil
from pathlib import Path

import pytest

from build_tools.graph import ROOT
from rlhf_ext._cli import main
from rlhf_ext._data import RowReader, read_completions, turn
from rlhf_ext._runs import may_read_differently
from rlhf_ext._runs._digests import digests_of
from tests.feedback.helpers import write_rows
from tests.train import toys
from tests.train.toys import metrics_of

RESUME = ["train", "--out=run", "--resume"]
CONFIG = Path("run/config.toml")
CHAT = [turn("user", "a"), turn("function", "dog"), turn("user", "cat")]
BOOK = "Title.\n*** START OF THE PROJECT GUTENBERG EBOOK CATS ***\nA cat."


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(sample):
        monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats" / sample, tmp_path / "stored"))

    return enter


def give_it_a_prompt_that_reads_differently():
    write_rows("prompts.jsonl", [{"prompt": CHAT}])
    # The release hashed the role as it was written.
    (digest,) = digests_of("prompts", ["user: a\n\nfunction: dog\n\nuser: cat"]).values()
    CONFIG.write_text(re.sub(r'(?<=prompts_sha256 = ")\w+', digest, CONFIG.read_text()))


def test_evaluate_says_that_the_held_out_prompts_are_in_doubt(enter, capsys):
    enter("run_v4")
    toys.save("run/model", toys.model())
    evaluate = ["evaluate", "--from-run=run", "--queries=2", "--frontier-prompts=0"]
    assert main([*evaluate, "--out=same"]) == 0
    assert "read differently" not in capsys.readouterr().err
    give_it_a_prompt_that_reads_differently()
    assert main([*evaluate, "--out=other"]) == 0
    assert "may have trained on some that count as held out" in capsys.readouterr().err


def test_it_says_so_once_and_then_holds_to_the_data_as_they_read(enter, capsys):
    enter("run_v4")
    give_it_a_prompt_that_reads_differently()
    for steps, said in [(3, 1), (4, 0)]:
        assert main([*RESUME, f"--steps={steps}"]) == 0
        assert capsys.readouterr().err.count("The prompts read differently") == said
    assert [row["step"] for row in metrics_of(Path("run"))] == [1, 2, 3, 4]
    write_rows("prompts.jsonl", [{"prompt": CHAT}] * 2)
    assert main([*RESUME, "--steps=5"]) == 1
    assert "the prompts are not those" in capsys.readouterr().err


@pytest.mark.parametrize(("sample", "name"), [("run_v1", "txt"), ("run_v4", "jsonl")])
def test_plain_prompts_that_were_changed_are_refused(enter, capsys, sample, name):
    enter(sample)
    path, before = Path(f"prompts.{name}"), CONFIG.read_text()
    path.write_text(path.read_text().replace("a dog", "a cat"))
    assert main(RESUME) == 1
    assert "the prompts are not those" in capsys.readouterr().err
    assert CONFIG.read_text() == before


@pytest.mark.parametrize(
    ("stored", "rows", "wanted"),
    [
        ({"format": 4, "verbatim": False}, [], False),
        ({"format": 4, "verbatim": True}, [], True),
        ({"format": 2}, [], True),
        ({"format": 4}, [{"prompt": CHAT, "completion": "b"}], True),
        ({"format": 5}, [{"prompt": CHAT, "completion": "b"}], False),
        ({"format": 4}, [{"prompt": "c", "completion": "d", "Weight": 0}], True),
    ],
)
@pytest.mark.filterwarnings("ignore:Rows marked as not to be learned")
def test_which_tables_may_read_differently(tmp_path, stored, rows, wanted):
    write_rows(path := tmp_path / "d.jsonl", [{"prompt": "a", "completion": "b"}, *rows])
    pairs = read_completions(path, RowReader())
    assert may_read_differently(stored | {"run": {"command": "sft"}}, path, pairs) == wanted


def test_a_book_reads_differently_only_if_its_licence_was_kept(tmp_path):
    (path := tmp_path / "book.txt").write_text(BOOK)
    assert [may_read_differently({"format": n}, path, []) for n in (1, 2)] == [True, False]
