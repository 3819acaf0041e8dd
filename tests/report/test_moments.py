"""A report is true at any moment of a run, and compares only like with like."""

import base64
import html
import json
import re
import shutil
from pathlib import Path

import pytest

from build_tools.graph import ROOT
from rlhf_ext._cli import main
from rlhf_ext._cli._train_outputs import Outputs
from rlhf_ext._report import _charts
from rlhf_ext._report._run import RunView
from rlhf_ext._runs._locks import locked
from rlhf_ext.train import PPOTrainer
from tests.browser import SCREENS, chromium, is_too_wide
from tests.train import toys

METHODS = {"PPO": [], "GRPO": ["--advantage=grpo", "--samples-per-prompt=3"]}
CREDIT = "Which tokens get the credit"


def text_of(*folders):
    assert main(["report", *map(str, folders), "--out=page.html"]) == 0
    body = re.sub(r"(?s)<(style|script).*?</\1>", "", Path("page.html").read_text())
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", body)).split())


@pytest.fixture
def moments(train, monkeypatch):
    """Trains for 4 steps, and leaves a copy of the folder from before each step."""

    def run(*flags):
        update = PPOTrainer.update

        def copying(self, rollout):
            shutil.copytree("run", f"after-{self.step}")
            return update(self, rollout)

        monkeypatch.setattr(PPOTrainer, "update", copying)
        assert train("--steps=4", "--save-every=2", *flags) == 0
        return toys.metrics_of(Path("run"))

    return run


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_each_moment(moments, method, tmp_path):
    metrics = moments(*METHODS[method])
    before = json.loads(Path("run/samples-before.json").read_text())
    states = [f"Going, after step {step} of 4" for step in (1, 2, 3)]
    with chromium() as browser:
        for step, state in enumerate(["Going, before its first step", *states, "Finished after 4"]):
            folder = Path(f"after-{step}" if step < 4 else "run")
            with locked(folder if step < 4 else Path("other")):
                text = text_of(folder)
            assert f"{method} report {folder} {state}" in text
            assert ("→" in text) == (step == 4)
            assert before["responses"][0]["response"].strip() in text
            if step:
                batch = f"In step {step}, before its update, on that step's prompts"
                assert (
                    f"{batch} score {metrics[step - 1]['score']:+.2f}".replace("+0.00", "0.00")
                    in text
                )
            assert (CREDIT in text) == (method == "PPO" and step >= 2)
            assert ("Explained variance" in text) == (method == "PPO" and step >= 1)
            for screen in SCREENS.values():
                page, errors = browser.new_context(**screen).new_page(), []
                page.on("pageerror", errors.append)
                page.goto((tmp_path / "page.html").as_uri())
                assert (is_too_wide(page), errors) == (False, [])
    assert "Stopped, after step 3 of 4" in text_of("after-3")


def test_a_run_that_was_stopped_after_one_step_claims_no_change(train, monkeypatch):
    def update(self, rollout, usual=PPOTrainer.update):
        if self.step:
            raise KeyboardInterrupt
        return usual(self, rollout)

    monkeypatch.setattr(PPOTrainer, "update", update)
    assert train() == 130
    text = text_of("run")
    assert "Stopped, after step 1 of 3" in text
    assert "→" not in text
    assert text.count("Before training, on ") == 2
    assert text.count("In step 1, before its update") == 3


@pytest.mark.parametrize("sample", ["run_v1", "run_v2", "run_v4", "samples_v3"])
def test_stored_samples_are_shown(tmp_path, monkeypatch, sample):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_charts, "charts", lambda _: [])
    formats, is_run = ROOT / "tests" / "formats", sample.startswith("run")
    shutil.copytree(formats / (sample if is_run else "run_v5") / "run", "run")
    if not is_run:
        shutil.copy(formats / f"{sample}.json", "run/samples-after.json")
    text = text_of("run")
    assert "Stopped, after step 2" in text
    assert CREDIT in text
    assert is_run or "tool: multiply result 314562" in text


def view_of(folder, metrics=({"step": 1},), **config):
    folder.mkdir()
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in config.items())
    (folder / "config.toml").write_text("".join(lines) + '[run]\ncommand = "train"\n')
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in metrics))
    return RunView(folder, folder.name, "#000")


@pytest.mark.parametrize(
    ("other", "warned"),
    [
        ({"reward_weights": [1.0, 1.0]}, []),
        ({"reward": ["m:b", "m:a"]}, []),
        ({"reward": ["m:a", "m:b", "m:c"], "reward_weights": [1, 1, 0]}, []),
        ({"learning_rate": 0.1}, []),
        ({"reward_weights": [1.0, 2.0]}, ["score", "eval/score"]),
        ({"reward": ["n:a", "m:b"]}, ["score", "eval/score", "reward/a", "eval/a"]),
        ({"eval_prompts": "other"}, ["eval/score", "eval/a"]),
        ({"eval_temperature": 0.0}, ["eval/score", "eval/a"]),
    ],
    ids=str,
)
def test_a_warning_just_where_figures_do_not_compare(tmp_path, other, warned):
    usual = {"reward": ["m:a", "m:b"], "eval_prompts": "test", "temperature": 1.0}
    runs = [view_of(tmp_path / "a", **usual), view_of(tmp_path / "b", **usual | other)]
    metrics = "score", "eval/score", "reward/a", "eval/a", "kl"
    assert [name for name in metrics if _charts._warning(runs, name)] == warned


def test_a_classifiers_other_label_is_another_reward(tmp_path):
    runs = [
        view_of(tmp_path / x, reward=["a/moods", "m:b"], reward_label=x) for x in ("joy", "fear")
    ]
    assert [bool(_charts._warning(runs, f"reward/{x}")) for x in ("moods", "b")] == [True, False]


def test_a_run_that_was_stopped_in_its_last_step_has_not_finished(train, monkeypatch):
    monkeypatch.setattr(Outputs, "finish", lambda _: None)
    assert train("--steps=1") == 0
    assert RunView(Path("run"), "", "").state == "Stopped, after step 1 of 1"


def test_an_evaluation_on_other_prompts_is_not_compared_with_the_first(train):
    Path("first.txt").write_text("good dog")
    assert train("--eval-prompts=first.txt", "--steps=1") == 0
    assert [row["step"] for row in RunView(Path("run"), "", "").evaluations] == [0, 1]
    Path("first.txt").write_text("bad cat")
    assert train("--resume", "--steps=2") == 0
    assert [row["step"] for row in RunView(Path("run"), "", "").evaluations] == [1, 2]
    assert "After step 2, on the evaluation's prompts" in text_of("run")


def test_legends_ticks_and_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [f"lr{rate}_with_the_same_rather_long_ending" for rate in ("0.03", "0.003")]
    row = {"step": 1, "kl": 0.5, "beta": 0.1}
    runs = [view_of(Path(x), [row], target_kl=6.0, seed=0, learning_rate=len(x)) for x in names]
    image = base64.b64decode(_charts.charts(runs)[0]["image"].partition(",")[2]).decode()
    labels = re.findall(r">([^<>]+)</text>", image)
    assert labels[:2] == ["1", "step"]
    assert labels[-3:] == ["lr0.03_…", "lr0.003_…", "target of 6"]
    differences, same = text_of(*names).partition("where the runs differ")[2].split("same in all")
    assert "learning_rate 39 40" in differences
    assert ("seed" in differences, "seed 0" in same) == (False, True)


@pytest.mark.slow
def test_a_conversation_is_shown_as_one(train):
    assert train("--steps=1") == 0
    call = {"function": {"name": "add", "arguments": {"a": "<b>"}}}
    samples = json.loads(Path("run/samples-after.json").read_text())
    samples["responses"][0] |= {
        "prompt_turns": [
            {"role": "system", "content": "Old."},
            {"role": "user", "content": "New?"},
        ],
        "turns": [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "add", "content": "<i>3"},
            {"role": "assistant", "content": "Three."},
        ],
        "read": {"0": "<u>given"},
    }
    Path("run/samples-after.json").write_text(json.dumps(samples))
    text = text_of("run")
    assert 'assistant calls add({"a": "<b>"}) tool: add result <i>3 assistant Three.' in text
    assert "1 earlier turn system Old. user New? <u>given" in text
