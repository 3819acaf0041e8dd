import json
import math
import signal
from pathlib import Path

import pytest
import torch

from rlhf_ext._cli import main
from rlhf_ext._data import HoldOut
from rlhf_ext._lm import Completion, TextCodec
from rlhf_ext.feedback import _labelers, _labels
from rlhf_ext.feedback._evaluation import _frontier, _summaries, win_rate
from rlhf_ext.feedback._evaluation._win_rate import ScoredQuery
from rlhf_ext.feedback._labels import Answer, Query, Store
from rlhf_ext.train import PPOConfig
from tests.feedback.helpers import summary_of, write_rows
from tests.train import toys

JUDGES = ["--labeler=tests.feedback.helpers:pick", "--reward=tests.train.toys:goodness"]


def fixed(probabilities):
    """A model that writes each word with these odds, whatever came before."""
    model = toys.of_family("phi")
    torch.nn.init.zeros_(model.lm_head.weight)
    model.lm_head.bias.data = torch.tensor(probabilities).clamp(min=1e-30).log()
    return model


@pytest.fixture
def evaluate(train):
    toys.save("even", fixed([0, 0, 0.5, 0.5, 0, 0, 0, 0]))
    toys.save("keen", fixed([0, 0, 0.9, 0.1, 0, 0, 0, 0]))
    usual = ["evaluate", "--out=e", "--model=keen", "--against=even", "--prompts=prompts.txt"]
    return lambda *flags: main([*usual, "--stop-strings", "--max-response-tokens=1", *flags])


@pytest.mark.slow
def test_against_figures_worked_out_by_hand(evaluate, capsys):
    assert evaluate(*JUDGES, "--queries=600", "--frontier-samples=2000") == 0
    summary = summary_of("e")
    assert summary["model"]["score"] == pytest.approx(0.8, abs=0.06)
    assert summary["against"]["score"] == pytest.approx(0, abs=0.09)
    assert summary["model"]["kl"] == pytest.approx(
        0.9 * math.log(1.8) + 0.1 * math.log(0.2), abs=0.06
    )
    # In two tries they write "good" with odds of 0.99 and 0.75. If both do, it is a draw.
    wins = summary["win_rate"]
    assert wins["low"] < 0.5 + (0.99 * 0.25 - 0.01 * 0.75) / 2 < wins["high"] < wins["low"] + 0.1
    assert wins["kinds"] == ["function"]
    for point in summary["frontier"]["points"]:
        assert point["score"] == pytest.approx(math.tanh(1 / point["beta"]), abs=0.04)
    # Any policy that prefers "good" is the best for its KL.
    frontier = summary["frontier"]
    assert frontier["best_score_at_its_kl"] == pytest.approx(frontier["model"]["score"], abs=0.12)
    assert "95% interval" in capsys.readouterr().out


def test_a_run_is_judged_on_the_prompts_it_held_out(train):
    prompts = [f"{'the ' * n}cat" for n in range(10)]
    Path("prompts.txt").write_text("\n".join(prompts))
    assert train("--seed=3", "--held-out=0.3") == 0
    assert (
        main(
            [
                "evaluate",
                "--from-run=run",
                "--seed=4",
                "--out=e",
                JUDGES[0],
                "--queries=6",
                "--frontier-samples=2",
            ]
        )
        == 0
    )
    rows = [json.loads(line) for line in Path("e/samples.jsonl").read_text().splitlines()]
    assert {row["prompt"] for row in rows} == set(HoldOut(0.3).split(prompts)[1]) < set(prompts)
    summary = summary_of("e")
    assert [Path(summary[side]["name"]).name for side in ("model", "against")] == ["model", "toy"]
    assert summary["frontier"]["best_score_at_its_kl"] is None


@pytest.mark.slow
def test_a_run_that_learned_its_reward_is_scored_by_that(train, tmp_path):
    flags = [flag for flag in toys.flags(tmp_path) if not flag.startswith("--reward")]
    assert main([*flags, JUDGES[0], "--total-labels=8", "--out=run"]) == 0
    assert (
        main(["evaluate", "--from-run=run", "--out=e", "--queries=4", "--frontier-prompts=0"]) == 0
    )
    assert summary_of("e")["reward"] == str(tmp_path / "run" / "reward")


def test_people_can_come_back_another_day(evaluate, monkeypatch):
    monkeypatch.setattr(_labelers.time, "sleep", lambda _: signal.raise_signal(signal.SIGINT))
    assert evaluate("--labeler=people", JUDGES[1], "--queries=2", "--answers=3") == 130
    store = Store(Path("e"))
    for who in "ab":
        while query := store.next_for(who)[0]:
            store.answer(query.id, "person", who, None if query.id else 0)
    assert main(["evaluate", "--out=e", "--resume", "--answers=2"]) == 130  # For a new query.
    for who in "ab":
        assert store.next_for(who)[0].id == 2
        store.answer(2, "person", who, 0)
    assert main(["evaluate", "--out=e", "--resume"]) == 0
    wins = summary_of("e")["win_rate"]
    assert (wins["queries"], wins["kinds"], wins["agreement"]) == (2, ["person"], 1)


def test_summaries(evaluate, capsys):
    write_rows("posts.jsonl", [{"prompt": "good cat", "completion": "good"}] * 2)
    toys.save("sure", fixed([0, 0, 1, 0, 0, 0, 0, 0]))
    assert (
        evaluate("--summaries", "--prompts=posts.jsonl", "--model=sure", "--max-response-tokens=2")
        == 0
    )
    summary = summary_of("e")
    assert summary["model"]["rouge1"] == summary["lead_3"]["rougeL"] == pytest.approx(200 / 3)
    assert summary["model"]["rouge_mean"] == pytest.approx(400 / 9)
    assert (summary["model"]["copied"]["1-grams"], summary["model"]["copied"]["2-grams"]) == (1, 0)
    assert summary["lead_3"]["copied"]["sentences"] == 1
    assert "win_rate" not in summary
    assert "ROUGE-L" in capsys.readouterr().out


def test_copying():
    found = _summaries.copying(["The cat sat! On a hat."], ["Then the CAT sat on that mat."])
    assert found == {
        "1-grams": 4 / 6,
        "2-grams": 3 / 5,
        "3-grams": 2 / 4,
        "4-grams": 1 / 3,
        "sentences": 0.5,
    }


@pytest.mark.download
def test_lead_3_ends_as_a_response_does():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    for settings, wanted in [
        ({}, "One. Mr. Two! Three?"),
        ({"max_response_tokens": 3}, "One. Mr"),
        ({"stop_strings": (".",), "stop_from": 2}, "One. Mr."),
    ]:
        config = PPOConfig(**settings)
        text = TextCodec(toys.model(), tokenizer, config)
        assert _summaries.lead_3(["One. Mr. Two!\n\nThree? Four."], text, config) == [wanted]


def test_majorities_draws_and_agreement():
    sources = ("policy", "reference", "policy", "reference")
    queries = [Query(0, "p", tuple("abcd"), sources), Query(1, "q", tuple("aacd"), sources)]
    answers = [Answer(queries[0], "person", "", best) for best in (0, 0, 1)]
    answers += [Answer(queries[1], "person", "", best) for best in (0, 1)]
    answers += [Answer(Query(2, "r", tuple("abcd"), ("policy",) * 4), "person", "", 0)]
    assert _labels.wins(answers) == [("p", 1), ("q", 0.5)]
    assert _labels.agreement(answers) == (2 / 4, 2)


def test_the_interval():
    outcomes = [(str(i), float(i < 8)) for i in range(10)]
    assert _labels.interval(outcomes) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    # Ten more looks at each prompt, with the same outcome, tell nothing new.
    assert _labels.interval(outcomes * 10) == pytest.approx(_labels.interval(outcomes))


def test_the_frontier_cannot_choose_its_prompts():
    scores = torch.randn(2, 50_000) + torch.tensor([[10.0], [-10.0]])
    # A normal tilted by exp(x / beta) moves by 1 / beta, at a KL of half the square of that.
    assert _frontier.tilted(scores, 1) == pytest.approx((0.5, 1), abs=0.05)
    assert _frontier.best_score_at(scores, 2) == pytest.approx(2, abs=0.05)
    assert _frontier.best_score_at(scores[:, :64], 4) is None


def test_summary_level_rouge_ignores_the_order_of_sentences():
    scores = _summaries.rouge(["Dogs bark. Cats purr."], ["Cats purr. Dogs bark."])
    assert (scores["rougeL"], scores["rougeLsum"]) == (50, 100)


def test_a_win_by_length_alone_shows():
    query = Query(0, "p", ("a", "b", "the longest", "c"), ("policy",) * 2 + ("reference",) * 2)
    found = win_rate([Answer(query, "mock", "m", 0)], "m")
    assert (found["rate"], found["rate_by_length"]) == (1, 0)


@pytest.mark.slow
def test_a_runs_own_reward_judges_it_unless_a_labeler_is_named(evaluate, train):
    write_rows("rows.jsonl", [{"prompt": p, "liked": "bad"} for p in toys.PROMPTS])
    Path("liking.py").write_text(
        "def score(prompts, responses, liked):\n"
        "    return [text.count(word) for text, word in zip(responses, liked)]"
    )
    task = ["--prompts=rows.jsonl", "--max-response-tokens=1", "--cut-off=score", "--model=even"]
    assert train(*task, "--reward=liking.py:score") == 0
    usual = ["evaluate", "--from-run=run", "--model=keen", "--frontier-prompts=0"]
    assert main([*usual, "--out=own"]) == main([*usual, "--out=named", JUDGES[0]]) == 0
    own, named = (summary_of(out)["win_rate"] for out in ("own", "named"))
    assert own["labeler"].endswith("liking.py:score")
    assert own["high"] < 0.5 < named["low"]


def ends_itself(completion_ids):
    """The text does not show EOS."""
    return [ids[-1] == toys.EOS for ids in completion_ids]


def of_cats(prompts, completion_ids):
    scores = zip(prompts, ends_itself(completion_ids), strict=True)
    return [score if prompt == "cat" else None for prompt, score in scores]


def constant(responses):
    return [0.7] * len(responses)


@pytest.mark.filterwarnings("ignore:Some responses are still cut off")
@pytest.mark.parametrize(
    ("reward", "flags", "wanted"),
    [
        ("ends_itself", [], (1, 16, 0)),
        ("ends_itself", ["--resample"], (1, 16, 0)),
        ("of_cats", [], (1, 4, 12)),
        ("constant", [], (0.5, 16, 0)),
    ],
)
def test_a_reward_judges_the_sampled_ids(evaluate, capsys, reward, flags, wanted):
    toys.save("curt", fixed([1, 0, 0, 0, 0, 0, 0, 0]))
    flags = [*flags, f"--reward={__name__}:{reward}", "--model=curt", "--frontier-prompts=0"]
    for more in ([], ["--resume"]):
        assert evaluate(*flags, "--queries=16", *more) == 0
        wins = summary_of("e")["win_rate"]
        assert (wins["rate"], wins["queries"], wins["unjudged"]) == wanted
        assert ("both models: 12 queries" in capsys.readouterr().out) == bool(wanted[2])
        Path("e/summary.json").unlink()
    picked = [answer.query.sources[answer.best] for answer in Store(Path("e")).answers()]
    assert picked == ["policy"] * (0 if reward == "constant" else wanted[1])


def test_each_model_picks_from_equally_many_judged_responses():
    query = Query(0, "p", tuple("abcd"), ("policy", "reference") * 2)
    completions, nan = list(map(Completion.stored, "abcd")), math.nan
    cases = [[1, 2, 3, 0], [1, 2, 3, nan], [1, nan, 3, nan], [1.1 + 2.2, 3.3, 0, 0]]
    assert [ScoredQuery(query, completions, x).outcome() for x in cases] == [1, 0, None, 0.5]
