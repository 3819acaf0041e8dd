import io
import json
from pathlib import Path

import pytest
import tomlkit
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_ext import gae
from rlhf_ext._cli import _common, main
from rlhf_ext.train import PPOTrainer
from tests.feedback.helpers import write_rows
from tests.train import toys
from tests.train.toys import metrics_of


def test_a_run(train, tmp_path, capsys):
    assert train() == 0
    out, progress = capsys.readouterr()
    assert [row["step"] for row in metrics_of(tmp_path / "run")] == [1, 2, 3]
    trained, start = (AutoModelForCausalLM.from_pretrained(f) for f in ("run/model", "toy"))
    assert not torch.equal(trained.lm_head.weight, start.lm_head.weight)
    assert "3/3" in progress
    assert "KL" in progress
    assert "8 responses to the training prompts" in out
    assert out.count("  before") == out.count("  after") == 7
    before = json.loads(Path("run/samples-before.json").read_text())
    assert {repr(row["kl"]) for row in (before, *before["responses"])} == {"0.0"}


def test_the_saved_config_repeats_the_run(train, tmp_path):
    assert train("--target-kl=none", "--prompt-suffix", r" the\n", "--seed=5") == 0
    saved = tomlkit.parse(Path("run/config.toml").read_text())
    assert (saved["target_kl"], saved["prompt_suffix"], saved["format"]) == ("none", " the\n", 5)
    assert main(["train", "--config=run/config.toml", "--out=again"]) == 0
    assert metrics_of(tmp_path / "again") == metrics_of(tmp_path / "run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", "0"], "steps must be greater than or equal to 1, got 0"),
        (["--prompts", "missing.txt"], "missing.txt"),
        (["--out", "prompts.txt"], "--out must be a folder"),
        (["--model", "./missing/model/"], "could not load the model ./missing/model/"),
        (["--reward", "missing:score"], "No module named 'missing'"),
        (["--reward", "math:missing"], "has no attribute 'missing'"),
        (["--reward", "math:pi"], "math:pi must be a function"),
        (["--reward", "math:sqrt"], "must take prompts and responses"),
        (["--reward", "math:pow"], "math:pow raised TypeError"),
        (["--reward", "toy"], "must be a classifier, but is a GPT2LMHeadModel"),
        (["--max-response-tokens=45"], "prompts.txt, line 3: the prompt has 4 tokens"),
        (["--book"], "no run of whole sentences of 32 to 64 tokens"),
    ],
)
@pytest.mark.mostly_slow
def test_bad_input_leaves_the_folder_usable(train, capsys, flags, message):
    assert train(*flags) == 1
    assert message in capsys.readouterr().err
    assert train() == 0


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("tokenizer*", "no tokenizer files"), ("*.safetensors", "could not load")],
)
def test_a_damaged_model(train, capsys, pattern, message):
    for path in Path("toy").glob(pattern):
        path.write_bytes(b"half") if path.suffix == ".safetensors" else path.unlink()
    assert train() == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mine_a:score", "inner/math.py:score"])
def test_a_reward_of_the_users_own(train, tmp_path, name):
    Path("inner").mkdir()
    for path in ("mine_a.py", "inner/math.py"):
        Path(path).write_text("def score(prompts, responses):\n    return [7] * len(prompts)")
    assert train("--reward", name) == 0
    assert metrics_of(tmp_path / "run")[0]["score"] == 7


def test_a_classifier_as_the_reward(train, tmp_path):
    toys.save(tmp_path / "judge", toys.classifier(["sad", "glad"]))
    for label in ("sad", "GLAD"):
        assert train("--reward=judge", f"--reward-label={label}", f"--out={label}") == 0
    sad, glad = (metrics_of(tmp_path / label)[0]["score"] for label in ("sad", "GLAD"))
    assert sad == pytest.approx(-glad) != 0


def test_tensorboard_goes_on_where_the_run_does(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert train("--log-with=tensorboard") == train("--resume", "--steps=4") == 0
    events = EventAccumulator("run/tensorboard").Reload().Scalars("kl")
    wanted = [(row["step"], pytest.approx(row["kl"])) for row in metrics_of(tmp_path / "run")]
    assert [(event.step, event.value) for event in events] == wanted


@pytest.mark.slow
def test_weights_and_biases_offline(train, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    assert train("--log-with=wandb") == 0
    wandb.teardown()
    (log,) = Path("run/wandb").glob("offline-*/*.wandb")
    assert tomlkit.parse(Path("run/config.toml").read_text())["run"]["id"] in log.name
    assert repr(metrics_of(tmp_path / "run")[-1]["kl"]).encode() in log.read_bytes()


@pytest.mark.parametrize(("encoding", "shown"), [("utf-8", "é"), ("ascii", r"\xe9")])
def test_model_text_cannot_upset_the_terminal(monkeypatch, encoding, shown):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert _common.printable("é\x1b[2J\nx") == shown + r"\x1b[2J\nx"


@pytest.mark.slow
@pytest.mark.download
def test_the_default_run_on_the_real_models(tmp_path, capsys):
    assert main(["train", f"--out={tmp_path}", "--steps=2", "--eval-episodes=8"]) == 0
    assert "8 responses to 8 prompts held out" in capsys.readouterr().out
    metrics = metrics_of(tmp_path)
    # It is estimated from samples, and after one step may have either sign.
    assert abs(metrics[0]["kl"]) < 1e-3 < abs(metrics[-1]["kl"])
    assert metrics[0]["stopped_token"] > 0.3
    assert AutoTokenizer.from_pretrained(tmp_path / "model").eos_token == "<|endoftext|>"
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.model_type == "gpt2"
    for response in json.loads((tmp_path / "samples-after.json").read_text())["responses"]:
        assert "".join(response["tokens"]).removesuffix("<|endoftext|>") == response["response"]


@pytest.mark.parametrize("bug", [ValueError, TypeError, ZeroDivisionError])
def test_a_bug_of_ours_keeps_its_traceback(train, monkeypatch, bug):
    def broken(*_):
        raise bug

    monkeypatch.setattr(PPOTrainer, "update", broken)
    with pytest.raises(bug):
        train()


def test_a_wrong_call_of_an_op_is_not_the_users_error(train, monkeypatch):
    monkeypatch.setattr(PPOTrainer, "update", lambda _, rollout: gae(rollout.rewards, rollout.kl))
    with pytest.raises(ValueError, match="values must have the shape of rewards"):
        train()


def test_a_classifier_that_would_not_read_the_whole_prompt_is_refused(train, capsys):
    judge, tokenizer = toys.save("judge", toys.classifier(["score"])), toys.tokenizer()
    tokenizer.model_max_length = 9
    tokenizer.save_pretrained(judge)
    assert train("--reward=judge") == 1
    assert "line 3: with its response it takes 10 tokens" in capsys.readouterr().err
    assert train("--reward=judge", "--max-prompt-tokens=20") == 0


def test_a_slice_of_a_folder_is_saved_with_its_whole_path(train):
    Path("sums").mkdir()
    write_rows("sums/train.jsonl", [{"prompt": "the cat"}, {"prompt": "a dog"}])
    assert train("--prompts=sums:train[:1]") == 0
    assert f'"{Path("sums").resolve()}:train[:1]"' in Path("run/config.toml").read_text()
