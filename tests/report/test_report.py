import base64
import json
from pathlib import Path

import pytest

from rlhf_ext._cli import main
from rlhf_ext._report._page import _formatted
from tests.browser import SCREENS, chromium, is_too_wide
from tests.train import toys

MARKUP = "</td></script><img src=x onerror=alert(1)>'\"{{ 7 }}"


@pytest.mark.slow
def test_the_page_in_a_browser(train, tmp_path):
    assert train() == train("--out=<b>$other$", "--target-kl=none", "--cut-off=penalty") == 0
    samples = json.loads(Path("run/samples-after.json").read_text())
    samples["responses"][0] |= {
        "prompt": MARKUP,
        "response": MARKUP,
        "tokens": [MARKUP, " b"],
        "rewards": [0.0, -0.5],
        "values": [1.0, 0.25],
        "bootstrap_value": 2.0,
        "cut_off": True,
    }
    samples["responses"][1]["prompt"] = "an example\n" * 50 + "the question"
    for side in ("before", "after"):
        Path(f"run/samples-{side}.json").write_text(json.dumps(samples))
    assert main(["report", "run", "<b>$other$", "--out=page.html"]) == 0

    with chromium() as browser:
        page, requests, errors = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto((tmp_path / "page.html").as_uri())
        assert (
            page.locator("img").evaluate_all("all => all.map(i => i.naturalWidth > 0)")
            == [True] * 8
        )
        assert page.locator("h3").all_inner_texts() == ["run", "<b>$other$"] * 2
        clipped = page.locator(".pair > .prompt", has_text="the question").inner_text()
        assert clipped.startswith("The whole prompt, of which this is the end\n…")
        assert clipped.endswith("the question")
        cell = page.locator("[data-advantages]").first
        assert cell.inner_text() == f"{MARKUP} bcut off: the critic expects +2.00"
        token, colours = cell.locator(".token").first, []
        for lam, advantage in [("0", "-0.750"), ("0.5", "-0.125"), ("1", "0.500")]:
            page.locator("#lam").fill(lam)
            assert token.get_attribute("title").startswith(f"advantage {advantage},")
            colours.append(token.evaluate("token => token.style.background"))
        page.locator("#lam").focus()
        for key in ("Tab", "ArrowRight"):
            page.keyboard.press(key)
        assert page.locator(".chosen").all_inner_texts() == [" b"]
        token.click()
        assert page.locator(".chosen").all_inner_texts() == [MARKUP]
        page.locator("#lam").fill("0")
        assert "advantage -0.750" in page.inner_text("#figures")
        assert "213, 94, 0" in colours[0]
        assert "0, 114, 178" in colours[2]
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert errors == []
        page.goto("about:blank")
        page.go_back()
        page.wait_for_selector("#shown:text-is('0.00')")
        assert page.input_value("#lam") == "0"
        assert token.get_attribute("title").startswith("advantage -0.750")
        image = base64.b64decode(page.locator("img").first.get_attribute("src").partition(",")[2])
        assert b">run<" in image
        assert b">&lt;b&gt;$other$<" in image


@pytest.mark.slow
def test_labelled_runs_beside_another(train, tmp_path):
    labelled = [flag for flag in toys.flags(tmp_path) if not flag.startswith("--reward")]
    labelled += ["--labeler=tests.feedback.helpers:pick", "--total-labels=60", "--steps=4"]
    labelled += [
        "--label-lookahead=0",
        "--validation-share=0.5",
        "--reward-normalization-samples=8",
    ]
    assert train() == main([*labelled, "--out=labelled"]) == 0
    Path("waiting").mkdir()
    Path("waiting/config.toml").write_text(Path("labelled/config.toml").read_text())
    assert main(["report", "labelled", "run", "waiting", "--out=page.html"]) == 0
    assert main(["report", "waiting"]) == main(["report", "run"]) == 0
    assert "different rewards" not in Path("run/report.html").read_text()
    before, after = (
        json.loads(Path(f"labelled/samples-{side}.json").read_text())["responses"][0]
        for side in ("before", "after")
    )
    metrics = toys.metrics_of(Path("labelled"))

    with chromium() as browser:
        for screen in SCREENS.values():
            (page := browser.new_context(**screen).new_page()).goto(
                (tmp_path / "page.html").as_uri()
            )
            page.locator("summary").last.click()
            assert not is_too_wide(page)
            first, _, waiting = (
                " ".join(t.split()) for t in page.locator(".run").all_inner_texts()
            )
            assert f"step 4 had labels {metrics[-1]['labels_function']} " in first
            assert f"% of {metrics[-1]['reward_held_out']} win rate" in first
            assert f"win rate {metrics[-1]['win_rate']:.0%}" in first
            assert "do not compare" not in first
            assert "before its first step, collecting its first labels" in waiting

            pair = page.locator(".pair").first
            assert pair.locator(".prompt").inner_text() == before["prompt"] == after["prompt"]
            cells = [pair.locator(side) for side in (".before", ".after")]
            is_beside = cells[0].bounding_box()["y"] == cells[1].bounding_box()["y"]
            assert is_beside == (screen is SCREENS["desktop"])
            for cell, response in zip(cells, (before, after), strict=True):
                assert f"{response['score']:.2f}" in cell.inner_text()

            assert page.locator("figure:has-text('different rewards')").count() == 2
            for title in ("Score", "Labels", "Reward model's accuracy", "Win rate"):
                source = page.get_by_alt_text(title, exact=True).get_attribute("src")
                assert base64.b64decode(source.partition(",")[2]).count(b"retrained-") == 2
            page.locator("[data-figures]").first.click()
            assert "advantage" in page.inner_text("#figures")


def test_a_number_that_rounds_to_0_has_no_sign():
    assert (
        _formatted("%+.1f, %.2f, %.0f%%, %+.2f", -0.04, -0.001, -0.2, -0.04)
        == "0.0, 0.00, 0%, -0.04"
    )


def test_metrics_whose_last_line_is_half_written(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "score": 2.0}\n{"step": 2, "sco')
    assert main(["report", str(tmp_path)]) == 0
    assert "Stopped, after step 1." in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "holds no run"),
        ('{"step": 1}\n{\n', [], "line 2: not valid JSON"),
        ("[]\n", [], "line 1: expected a step's metrics"),
        ("", ["--out=metrics.jsonl"], "must name an .html file"),
    ],
)
def test_bad_input(tmp_path, capsys, content, flags, message):
    if content is not None:
        (tmp_path / "metrics.jsonl").write_text(content)
    assert main(["report", str(tmp_path), *flags]) == 1
    assert message in capsys.readouterr().err
