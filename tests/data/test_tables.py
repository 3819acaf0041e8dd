"""Parquet, folders and data sets."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from build_tools.graph import ROOT
from rlhf_ext._data import read_prompts
from tests.feedback.helpers import write_rows

ROWS = [{"prompt": text, "answer": len(text)} for text in ("the cat", "a dog")]


def contents(path):
    return [{"prompt": prompt.text, **prompt.columns} for prompt in read_prompts(path)]


def test_json_and_nanoseconds_in_parquet(tmp_path):
    values = [{"a": [1, None]}, "text"]
    texts = pa.array(map(json.dumps, values), pa.json_())
    columns = {"prompt": ["a", "b"], "rule": texts, "at": pa.array([1, 2], pa.timestamp("ns"))}
    columns["nested"] = pa.StructArray.from_arrays([texts], ["x"])
    pq.write_table(pa.table(columns), tmp_path / "p.parquet")
    found = contents(tmp_path / "p.parquet")
    assert [row["rule"] for row in found] == [row["nested"]["x"] for row in found] == values


def test_a_folder_of_shards(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "README.md").write_text("About")
    write_rows(tmp_path / "data" / "train-00000.jsonl", ROWS[:1])
    pq.write_table(pa.Table.from_pylist(ROWS[1:]), tmp_path / "data" / "train-00001.parquet")
    assert contents(tmp_path) == ROWS
    (tmp_path / "dataset_infos.json").write_text("{}")
    write_rows(tmp_path / "data" / "Testing.jsonl", [{"prompt": "unseen"}])
    with pytest.raises(ValueError, match="several splits: name one"):
        read_prompts(tmp_path)
    assert contents(tmp_path.with_name(tmp_path.name + ":train")) == ROWS


def test_files_that_are_no_shards_of_one_set_are_named(tmp_path):
    for name, row in zip(("main.jsonl", "socratic.jsonl"), ROWS, strict=True):
        write_rows(tmp_path / name, [row])
    with pytest.warns(UserWarning, match="all read: main.jsonl, socratic.jsonl"):
        assert contents(tmp_path) == ROWS


def test_a_saved_data_set_and_a_named_one(tmp_path, monkeypatch, train):
    splits = {
        "train": datasets.Dataset.from_list(ROWS),
        "test": datasets.Dataset.from_list(ROWS[1:]),
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    with pytest.raises(ValueError, match="has the splits train, test: name one"):
        read_prompts(tmp_path / "saved")
    assert contents(tmp_path / "saved:test") == ROWS[1:]
    assert train("--prompts=saved:train") == 0

    def load_dataset(*names, split):
        assert names == ("someone/sums", "main")
        return splits[split]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert contents(type(tmp_path)("someone/sums:main:train")) == ROWS


NUMBERS = [{"prompt": str(number)} for number in range(20)]


@pytest.mark.parametrize(
    ("split", "numbers"),
    [
        ("train[:3]", [0, 1, 2]),
        ("train[10%:20%]", [2, 3]),
        ("train[-2:]", [18, 19]),
        ("train[:1]+train[18:100]", [0, 18, 19]),
    ],
)
def test_a_slice_of_a_split(tmp_path, monkeypatch, split, numbers):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "files").mkdir()
    write_rows(folder / "train-0.jsonl", NUMBERS[:2])
    write_rows(folder / "train-1.jsonl", NUMBERS[2:])
    write_rows(folder / "test.jsonl", [{"prompt": "unseen"}])
    table = datasets.Dataset.from_list(NUMBERS)
    datasets.DatasetDict(train=table, test=table.select([5])).save_to_disk(tmp_path / "splits")
    table.save_to_disk(tmp_path / "one")
    # With a subset, a folder is read by `load_dataset`, as a name is.
    sources = [f"{name}:{split}" for name in ("files", "splits", "files:default")]
    for source in (*sources, f"one:{split.replace('train', '')}"):
        assert [int(one.text) for one in read_prompts(tmp_path / source)] == list(numbers), source
    assert read_prompts(tmp_path / sources[1])[-1].place.endswith(f"row {numbers[-1] + 1}")

    def load_dataset(*names, split):
        asked.append((*names, split))
        return table

    asked = []
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    read_prompts(Path(f"someone/sums:{split}"))
    assert asked == [("someone/sums", split)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("one:test", "holds one data set, and no split test"),
        ("one:test[:2]", "holds one data set, and no split test"),
        ("one[:2]", "Write a slice after the split"),
        ("files:test", "has no split test"),
        ("files:train[2]", "is not a slice"),
        ("files:train[::2]", "is not a slice"),
    ],
)
def test_a_split_that_is_not_there_is_refused(tmp_path, source, message):
    datasets.Dataset.from_list(NUMBERS, split="train").save_to_disk(tmp_path / "one")
    assert len(read_prompts(tmp_path / "one:train")) == len(NUMBERS)
    (tmp_path / "files").mkdir()
    write_rows(tmp_path / "files" / "train.jsonl", NUMBERS)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / source)


@pytest.mark.parametrize(
    "name",
    [
        *("heldout", "held_out", "hold-out", "HeldOut", "holdouts", "unseen", "evals", "tests"),
        *("test", "testset", "valid_2", "evaluation", "sumsDev", "eval/0", "problems_heldout"),
    ],
)
def test_a_file_that_is_set_aside_is_not_read_with_the_others(tmp_path, name):
    (aside := tmp_path / f"{name}.jsonl").parent.mkdir(exist_ok=True)
    write_rows(aside, ROWS[1:])
    assert contents(tmp_path) == ROWS[1:]
    write_rows(tmp_path / "problems.jsonl", ROWS[:1])
    with pytest.raises(ValueError, match=f"{name}.jsonl is not read together with problems.jsonl"):
        read_prompts(tmp_path)
    if "problems" in name:
        with pytest.raises(ValueError, match="several splits"):
            read_prompts(Path(f"{tmp_path}:problems"))
    else:
        assert contents(Path(f"{tmp_path}:problems")) == ROWS[:1]


@pytest.mark.filterwarnings("ignore:These are all read")
def test_a_word_that_only_holds_a_splits_name_sets_nothing_aside(tmp_path):
    for name in ("contest", "values", "devices", "food", "train", "latest"):
        write_rows(tmp_path / f"{name}.jsonl", ROWS[:1])
    assert len(read_prompts(tmp_path)) == 6


def test_columns_that_nothing_uses_are_named_once(train, capsys):
    write_rows("p.jsonl", [row | {"Source": "me"} for row in ROWS])
    with open("rewards.py", "w") as file:
        file.write("def right(prompts, responses, answer): return answer")
    assert train("--prompts=p.jsonl", "--reward=rewards.py:right") == 0
    assert capsys.readouterr().err.count("These columns are not used: Source.") == 1


def repeated(count, text):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), count), [text])


@pytest.mark.parametrize("name", ["rows.parquet", "text.parquet", "list.parquet", "huge.jsonl"])
@pytest.mark.slow
def test_a_file_past_the_limits_is_refused_in_little_memory(tmp_path, name):
    column = repeated(2_000_000, "a") if name == "rows.parquet" else repeated(4000, "a" * 2**20)
    column = pa.ListArray.from_arrays([0, len(column)], column) if "list" in name else column
    pq.write_table(
        pa.table({"prompt": column}), tmp_path / name, compression="zstd", store_schema=False
    )
    if name == "huge.jsonl":
        with (tmp_path / name).open("r+b") as file:
            file.truncate(5 << 30)
    program = (
        f"import pathlib, rlhf_ext._data as d; d.read_prompts(pathlib.Path('{tmp_path / name}'))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=ROOT,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30)),
    )
    assert ("holds over 4 GB" if "huge" in name else "unpacks to over 250 times") in done.stderr
