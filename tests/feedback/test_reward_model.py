import json
import math
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from build_tools.graph import ROOT
from rlhf_ext._cli import main
from rlhf_ext._runs import Adam
from rlhf_ext.feedback import load_reward
from rlhf_ext.feedback._reward import RewardModel, _fitting
from rlhf_ext.train import PPOConfig
from tests.batches import assert_is, assert_within
from tests.feedback.helpers import preferences, summary_of, write_rows
from tests.launching import run_command
from tests.train import toys
from tests.train.toys import metrics_of

STORED = ROOT / "tests" / "formats"
FLAGS = [
    "train-reward",
    "--labels=l.jsonl",
    "--model=toy",
    "--stop-strings=.",
    "--learning-rate=0.01",
]


@pytest.fixture
def fit(train):
    write_rows("l.jsonl", preferences(60))
    return lambda *flags: main([*FLAGS, "--out=rm", *flags])


def test_the_loss():
    assert_is(
        _fitting.best_of_k_loss(torch.tensor([1.0, 2, 3, 4]).log(), [0, 0, 1, 0]), math.log(10 / 3)
    )
    pairwise = -torch.nn.functional.logsigmoid(torch.tensor(2.0 - 0.5))
    assert_is(_fitting.best_of_k_loss(torch.tensor([2.0, 0.5]), [1, 0]), pairwise.item())


def test_the_new_head(tmp_path):
    name = toys.save(tmp_path, toys.of_family("llama", hidden_size=1024))
    first, again, other = (
        RewardModel.untrained(name, PPOConfig(), torch.device("cpu"), key).model.score.weight
        for key in (0, 0, 1)
    )
    assert first.std().item() == pytest.approx(1025**-0.5, rel=0.1)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.slow
def test_it_learns_and_ppo_learns_from_it(fit, train, tmp_path, monkeypatch):
    tie = {"prompt": "a", "responses": ["cat", "dog"], "best": "tie"}
    write_rows("l.jsonl", [*preferences(600), tie, tie | {"responses": ["a", "a"], "best": 0}])
    normalized, normalize = [], RewardModel.normalize

    def note(self, prompts, responses, ranks):
        normalize(self, prompts, responses, ranks)
        normalized.append((prompts, responses, self(prompts, responses)))

    monkeypatch.setattr(RewardModel, "normalize", note)
    assert fit("--max-response-tokens=3", "--epochs=2") == 0
    summary = summary_of("rm")
    assert (summary["labels"], summary["ties"], summary["identical"]) == (602, 1, 1)
    assert summary["held_out"] + summary["trained_on"] == 600
    assert summary["accuracy"] > 0.8 > 0.3 > summary["chance"]

    (_, _, before), (prompts, responses, after) = normalized
    assert_within(load_reward("rm")(prompts, responses), after, 1e-5)
    for scores in (before, after):
        assert_within(torch.stack([scores.mean(), scores.std(correction=0)]), [0, 1], 1e-4)
    assert AutoModelForSequenceClassification.from_pretrained("rm/model").num_labels == 1

    flags = [
        "--steps=20",
        "--batch-size=32",
        "--max-response-tokens=3",
        "--cut-off=score",
        "--beta=0.05",
    ]
    assert train("--reward=rm", *flags) == 0
    assert abs(metrics_of(tmp_path / "run")[0]["score"]) < 0.6
    texts = [
        r["response"] for r in json.loads(Path("run/samples-after.json").read_text())["responses"]
    ]
    assert sum(toys.goodness([], texts)) / len(texts) > 2


def test_it_reads_prompts_as_it_was_trained_to(fit):
    assert fit("--max-prompt-tokens=2", "--prompt-keep=start", "--prompt-suffix= .") == 0
    reward = load_reward("rm")
    # One at a time: a matrix product may round equal rows differently by their place in it.
    short = reward(["the cat"], [" dog"])
    assert short == reward(["the cat bad bad"], [" dog"]) == reward(["the cat"], ["dog"])
    assert short != reward(["bad bad"], [" dog"])


def assert_same_model(first, second, tolerance=0):
    found, wanted = (load_file(f"{out}/model/model.safetensors") for out in (first, second))
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)
    assert summary_of(first) == summary_of(second)


def test_stopped_and_resumed(fit, monkeypatch, capsys):
    assert fit("--out=unbroken") == 0
    step = Adam.step

    def interrupted(self, rate):
        if self.steps == 2:
            signal.raise_signal(signal.SIGTERM)
        return step(self, rate)

    monkeypatch.setattr(Adam, "step", interrupted)
    assert fit() == 143
    assert fit() == 1
    assert "already holds a run" in capsys.readouterr().err
    assert main(["train", "--out=rm", "--resume"]) == 1
    assert "holds no run of `rlhf-ext train`" in capsys.readouterr().err
    assert main(["train-reward", "--out=rm", "--resume"]) == 0
    assert_same_model("rm", "unbroken")


@pytest.mark.slow
def test_split_over_passes_and_processes(fit, tmp_path):
    assert fit() == fit("--out=micro", "--micro-batch-size=9", "--gradient-checkpointing") == 0
    assert_same_model("micro", "rm", 1e-4)
    run_command(
        "fork",
        "train-reward",
        f"--config={tmp_path}/rm/config.toml",
        f"--out={tmp_path}/two",
    )
    assert_same_model("two", "rm", 1e-4)


def test_bad_labels_leave_the_folder_free(fit, capsys):
    write_rows("bad.jsonl", [*preferences(2), preferences(1)[0] | {"best": 4}])
    write_rows("ties.jsonl", [preferences(1)[0] | {"best": "tie"}])
    for name, message in [
        ("bad.jsonl", "line 3: best must be"),
        ("ties.jsonl", "all 1 labels are ties"),
        ("", "must not be empty"),
    ]:
        assert fit(f"--labels={name}") == 1
        assert message in capsys.readouterr().err
    assert not Path("rm").exists()


@pytest.mark.download
def test_the_papers_ids_are_gpt2s_whatever_the_model(fit, monkeypatch):
    row = {"query": [464, 3797, 50259], "sample0": [922, 13], "sample1": [2089, 50259], "best": 0}
    Path("paper.json").write_text(json.dumps([row]))
    seen, of = [], _fitting.SplitLabels.of
    monkeypatch.setattr(
        _fitting.SplitLabels, "of", lambda labels, *rest: seen.extend(labels) or of(labels, *rest)
    )
    assert fit("--labels=paper.json") == 0
    assert (seen[0].prompt.text, seen[0].responses) == ("The cat", (" good.", " bad"))


@pytest.mark.parametrize("sample", ["feedback_v1", "feedback_v2"])
def test_a_stored_reward_model_gives_its_scores(sample):
    wanted = json.loads((STORED / sample / "scores.json").read_text())
    reward = load_reward(STORED / sample / "reward")
    assert_within(reward(wanted["prompts"], wanted["responses"]), wanted["scores"], 1e-4)


@pytest.mark.parametrize(
    ("sample", "kinds"),
    [
        ("feedback_v1", {"function": 4, "person": 1}),
        *((f"feedback_v{n}", {"function": 1, "person": 1}) for n in (2, 3)),
    ],
)
def test_stored_labels_still_open(tmp_path, monkeypatch, sample, kinds):
    monkeypatch.chdir(shutil.copytree(STORED / sample, tmp_path / "stored"))
    assert main(["label", ".", "--export=again.jsonl"]) == 0
    assert Path("again.jsonl").read_text() == Path("labels.jsonl").read_text()
    toys.save("toy")
    assert main([*FLAGS, "--labels=labels.jsonl", "--out=rm"]) == 0
    assert summary_of("rm")["kinds"] == kinds


def test_what_is_cut_is_counted_and_reported(fit, capsys):
    long = " cat" * 60  # More than the model's context, which keeps the end.
    rows = [{"prompt": "a", "chosen": f" good{long}", "rejected": f" bad{long}"}]
    rows += [{"prompt": "the dog " * 9, "chosen": " good", "rejected": " bad"}]
    write_rows("l.jsonl", rows + preferences(8))
    assert fit("--max-prompt-tokens=8") == 0
    assert (summary_of("rm")["cut"], summary_of("rm")["identical_as_read"]) == (2, 1)
    assert "Of 10 comparisons, 2 are cut" in capsys.readouterr().err


def test_a_label_that_the_model_cannot_read_whole_is_refused(train, capsys):
    write_rows("long.jsonl", [{"prompt": "the", "chosen": "good " * 48, "rejected": "bad"}] * 2)
    assert main(["train-reward", "--labels=long.jsonl", "--model=toy", "--out=long"]) == 1
    assert "long.jsonl, line 1: with its response it takes 49 tokens" in capsys.readouterr().err
