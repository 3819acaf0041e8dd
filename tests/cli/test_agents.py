"""`rlhf-ext train` with a tool, an environment or a teacher."""

import json
import signal
import threading
from pathlib import Path

import pytest

from examples import calculator
from rlhf_ext._cli import main
from tests.train import agents, toys
from tests.train.toys import metrics_of

ECHO = "--environment=tests.train.agents:Echo"


def samples_of(name="after"):
    return json.loads(Path(f"run/samples-{name}.json").read_text())


@pytest.fixture
def unrewarded(tmp_path, monkeypatch):
    """Runs the command on a toy model with no --reward."""
    flags = [flag for flag in toys.flags(tmp_path) if not flag.startswith("--reward")]
    monkeypatch.chdir(tmp_path)
    return lambda *others: main([*flags, "--out=run", "--max-response-tokens=24", *others])


def test_a_tool(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = agents.tokenizer(parses=None)
    toys.of_family("llama", vocab_size=len(words)).save_pretrained("toy")
    words.save_pretrained("toy")
    Path("rows.jsonl").write_text(json.dumps({"prompt": "6 times 7?", "answer": 42}))
    flags = ["train", "--out=run", "--model=toy", "--prompts=rows.jsonl", "--steps=1"]
    flags += ["--batch-size=2", "--eval-episodes=2", "--max-response-tokens=200", "--beta=0"]
    flags += [f"--tool={calculator.__file__}:multiply", f"--reward={calculator.__file__}:correct"]
    assert main(flags) == 1
    assert "--response-template" in capsys.readouterr().err

    wrong = agents.call(arguments='{"a": 6}')
    agents.script_replies(
        monkeypatch, words, [[agents.call(), f"42{agents.END}"], [wrong, agents.END]]
    )
    assert main([*flags, f"--response-template={json.dumps(calculator.RESPONSE_TEMPLATE)}"]) == 0
    printed = capsys.readouterr().out
    assert "You may call multiply" in printed
    assert "tool: 42\n" in printed
    (metrics,) = metrics_of(Path("run"))
    assert metrics.items() >= {"score": 0.5, "turns": 2, "tool_failures": 0.5}.items()
    right, failed = samples_of()["responses"]
    assert [one["role"] for one in right["turns"]] == ["assistant", "tool", "assistant"]
    assert "".join(right["tokens"]) == f"{agents.call()}42{agents.END}"
    assert len(right["tokens"]) == len(right["values"]) == len(right["rewards"])
    assert "42" in right["read"][str(len(right["tokens"]) - 3)]
    assert ".py" not in failed["turns"][1]["content"], "the model gets the tool's own error"
    assert "kl" not in {*metrics, *right}
    assert main(["train", "--out=run", "--resume", "--steps=2"]) == 0
    assert main(["report", "run"]) == 0
    assert main(["evaluate", "--from-run=run", "--out=judged"]) == 1
    assert "has tools or an environment" in capsys.readouterr().err


@pytest.mark.parametrize("threads", ["--tool-threads", "--no-tool-threads"])
@pytest.mark.parametrize("mishap", ["raises", "hangs"])
def test_an_environment_that_fails_leaves_the_last_whole_step(
    unrewarded, monkeypatch, capsys, mishap, threads
):
    # Threads would draw from the global generator in any order.
    monkeypatch.setattr(agents.random, "choice", max) if threads == "--tool-threads" else None
    assert unrewarded(ECHO, threads, "--out=unbroken") == 0
    released, step, metrics = threading.Event(), agents.Echo.step, Path("run/metrics.jsonl")

    def failing(self, messages):
        if metrics.exists() and metrics.read_text().count("\n") == 2 and not released.is_set():
            if mishap == "raises":
                raise KeyError("door")
            signal.raise_signal(signal.SIGTERM)
            released.wait(60)
        return step(self, messages)

    monkeypatch.setattr(agents.Echo, "step", failing)
    assert unrewarded(ECHO, threads) == (1 if mishap == "raises" else 128 + signal.SIGTERM)
    released.set()
    assert mishap == "hangs" or "Echo.step raised KeyError: 'door' (" in capsys.readouterr().err
    assert unrewarded("--resume") == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    assert metrics_of(Path("run")) == metrics_of(Path("unbroken"))
    weights = [Path(f"{x}/model/model.safetensors").read_bytes() for x in ("run", "unbroken")]
    assert weights[0] == weights[1]


def test_a_teacher_alone(unrewarded, capsys):
    toys.save("teacher", toys.model(0.4))
    assert unrewarded("--teacher=teacher", "--steps=8", "--eval-episodes=32") == 0
    assert "divergence     cut off" in capsys.readouterr().out
    assert samples_of()["divergence"] < samples_of("before")["divergence"] / 2
    assert "score" not in {*samples_of(), *metrics_of(Path("run"))[0]}
    assert main(["report", "run"]) == 0
    toys.save("teacher")
    assert unrewarded("--resume", "--steps=9") == 1
    assert "the weights of --teacher are not those" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tool=multiply"], "must have the form module:name"),
        (["--tool=examples.calculator:divide"], "could not import"),
        (["--environment=tests.train.test_episodes:Asking"], "nothing to learn from"),
        ([ECHO, "--labeler=mock"], "not episodes"),
    ],
)
def test_refusals(unrewarded, capsys, flags, words):
    assert unrewarded(*flags) == 1
    assert words in capsys.readouterr().err
