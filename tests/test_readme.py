import re

import pytest

from benchmarks import report
from benchmarks.tables import BLOCKS
from build_tools.graph import ROOT


@pytest.mark.download
def test_the_examples_run():
    shortest, step = re.findall(
        r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S
    )
    exec(shortest, names := {})
    drawn, eos = names["drawn"], names["tokenizer"].eos_token_id
    responses = drawn.input_ids[:, names["prompts"]["input_ids"].shape[1] :].tolist()
    lengths = [row.index(eos) + 1 if eos in row else len(row) for row in responses]
    assert min(lengths) < max(lengths), "no response ended early"
    assert names["stats"]["tokens"] == sum(lengths)
    assert names["stats"]["approx_kl"] < 1e-6
    assert all(weight.grad.any() for weight in names["model"].parameters())
    exec(step, names)
    assert names["stats"]["tokens"] == 7
    assert names["logits"].grad.any(-1).int().tolist() == names["mask"].tolist()


def test_links_between_pages_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
    links = [
        (page, link)
        for page in pages
        for link in re.findall(r"\]\(([\w/.]+\.(?:md|svg))", page.read_text("utf-8"))
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_measured_figures_are_those_of_the_stored_results():
    """If not, `make bench-report` rewrites them."""
    pages = [page.read_text("utf-8") for page in report.PAGES]
    assert {found[1] for text in pages for found in report.BLOCK.findall(text)} == set(BLOCKS)
    assert [report.rewritten(text) for text in pages] == pages
