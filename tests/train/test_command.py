import io
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_ext._cli import main
from rlhf_ext.train import PPOTrainer, _command
from rlhf_ext.train._rewards import Sentiment
from tests.train import toys


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the command on a toy model in a folder, with a toy reward."""
    toys.model().save_pretrained(tmp_path / "toy")
    toys.tokenizer().save_pretrained(tmp_path / "toy")
    (tmp_path / "prompts.txt").write_text("\n".join(toys.PROMPTS))
    monkeypatch.setattr(_command, "_sentiment", lambda _: toys.goodness)
    monkeypatch.setattr(_command, "_SENTENCE_ENDS", (".",))
    monkeypatch.chdir(tmp_path)
    usual = ["train", "--out", "run", "--model", "toy", "--prompts", "prompts.txt", "--steps", "3"]
    return lambda *flags: main([*usual, *flags])


def steps_logged(out):
    return [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def differs(folder, other):
    trained, start = (AutoModelForCausalLM.from_pretrained(f) for f in (folder, other))
    return not torch.equal(trained.lm_head.weight, start.lm_head.weight)


def test_a_run(train, tmp_path, capsys):
    assert train() == 0
    out, progress = capsys.readouterr()
    assert steps_logged(tmp_path / "run") == [1, 2, 3]
    assert differs("run/model", "toy")
    assert "3/3" in progress
    assert "KL" in progress
    assert "responses to the training prompts" in out
    assert out.count("before") == out.count("after") == 7


def test_another_run_is_never_overwritten(train, tmp_path, capsys):
    train()
    assert train("--steps", "1") == 1
    assert "run already holds a run" in capsys.readouterr().err
    assert steps_logged(tmp_path / "run") == [1, 2, 3]


@pytest.mark.parametrize(("trouble", "status"), [(KeyboardInterrupt, 130), (ValueError, 1)])
def test_a_run_that_stops_early_keeps_what_it_learned(
    train, tmp_path, monkeypatch, trouble, status
):
    update = PPOTrainer.update

    def fail_third(self, rollout):
        if self._step == 2:
            raise trouble
        return update(self, rollout)

    monkeypatch.setattr(PPOTrainer, "update", fail_third)
    assert train() == status
    assert steps_logged(tmp_path / "run") == [1, 2]
    assert differs("run/model", "toy")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", "0"], "steps must be at least 1, got 0"),
        (["--prompts", "missing.txt"], "missing.txt"),
        (["--out", "prompts.txt"], "--out must be a folder"),
        (["--model", "./missing/model/"], "could not load the model ./missing/model/"),
    ],
)
def test_bad_input_leaves_the_folder_usable(train, capsys, flags, message):
    assert train(*flags) == 1
    assert message in capsys.readouterr().err
    assert train() == 0


@pytest.mark.parametrize(("encoding", "shown"), [("utf-8", "é"), ("ascii", r"\xe9")])
def test_model_text_cannot_upset_the_terminal(monkeypatch, encoding, shown):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert _command._printable(" é\x1b[2J\nx ") == shown + r"\x1b[2J\nx"


@pytest.mark.slow
@pytest.mark.download
def test_the_default_run_on_the_real_models(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_command, "_EVALUATION_BATCHES", 1)
    assert main(["train", "--out", str(tmp_path), "--steps", "2"]) == 0
    assert "responses to 60 prompts held out" in capsys.readouterr().out
    metrics = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert abs(metrics[0]["kl"]) < 1e-3 < metrics[-1]["kl"]
    assert metrics[0]["stopped_token"] > 0.3
    assert AutoTokenizer.from_pretrained(tmp_path / "model").eos_token == "<|endoftext|>"
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.model_type == "gpt2"


@pytest.mark.slow
@pytest.mark.download
def test_the_sentiment_of_a_text_does_not_depend_on_its_batch():
    reward = _command._sentiment("cpu")
    assert isinstance(reward, Sentiment)
    alone = reward(["It was"], [" wonderful."])
    together = reward(["It was", "It was"], [" wonderful.", " truly and utterly awful."])
    assert alone[0] > 5
    assert abs(together[0] - alone[0]) < 1e-3
    assert together[1] < -5
    # Past the classifier's length, it is the prompt that gets cut.
    good, bad = reward(["the day " * 400 + "was"] * 2, [" wonderful.", " awful."])
    assert good > bad + 1
