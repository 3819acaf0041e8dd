import math
import re

import pytest
import torch

from benchmarks import report
from benchmarks.tables import BLOCKS
from build_tools.graph import ROOT
from rlhf_ext import hf, ppo_loss
from tests.hf.families import batch, tiny
from tests.hf.test_critics import classifier_of, critic_of


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


@pytest.mark.slow
@pytest.mark.download
def test_the_examples_run():
    shortest, step = examples_in("README.md")
    exec(shortest, names := {})
    drawn, eos = names["drawn"], names["tokenizer"].eos_token_id
    responses = drawn.input_ids[:, names["prompts"]["input_ids"].shape[1] :].tolist()
    lengths = [row.index(eos) + 1 if eos in row else len(row) for row in responses]
    assert min(lengths) < max(lengths), "no response ended early"
    assert names["stats"]["tokens"] == sum(lengths)
    assert names["stats"]["approx_kl"] < 1e-6
    assert all(weight.grad.any() for weight in names["model"].parameters())
    exec(step, names)
    assert names["stats"]["approx_kl"] < 1e-6
    assert names["head"].weight.grad.any()


def test_the_examples_of_critics_and_reward_models_run():
    ids, attended, scored = (x[:12] for x in batch())
    names = {"torch": torch, "hf": hf, "ppo_loss": ppo_loss, "model": tiny("llama")}
    names |= {"input_ids": ids, "attention_mask": attended, "loss_mask": scored}
    names |= {"critic": critic_of("llama"), "reward_model": classifier_of("llama", 1)}
    names |= {"reference": names["model"], "old_logprobs": -scored.float()}
    names |= {"advantages": torch.ones(12)}
    for example in examples_in("docs/critics.md"):
        exec(example, names)
    assert names["dpo_loss"].item() == pytest.approx(math.log(2))
    assert names["reward_loss"].requires_grad
    assert all(weight.grad.any() for weight in names["model"].parameters())


def test_the_ppo_step_from_the_ops_runs():
    exec(examples_in("docs/ops.md")[1], names := {})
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
