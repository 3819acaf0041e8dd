"""The fused output layer on a model, under TRL 1.16 and 1.21."""

import inspect

import pytest
import torch
from trl.trainer import utils

from rlhf_ext.integrations import call_counts
from rlhf_ext.integrations import trl as adapter
from rlhf_ext.integrations._trl import layer, trainers
from tests.integrations.comparing import assert_agrees
from tests.train import toys

HAS_IDS = "score_ids" in inspect.getsource(utils.add_fused_lm_head)
IDS = [(), ("support_ids",), ("score_ids",), ("support_ids", "score_ids")][: 4 if HAS_IDS else 1]
HAS_VOCAB_SIZE = "unpadded_vocab_size" in inspect.getsource(utils.add_fused_lm_head)
FAMILIES = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 8},
    "granite": {"logits_scaling": 3.0},
    "phi": {},  # Its output layer has a bias.
}


def served():
    return call_counts().get("trl.ChunkedLogProbFunction", {"served": 0})["served"]


def assert_patch_agrees(family, outputs, ids=(), padding=0):
    model = toys.of_family(family, vocab_size=301 + padding, **FAMILIES[family]).eval()
    if padding:
        model.config.unpadded_vocab_size = 301
    utils.add_fused_lm_head(model, temperature=0.7, outputs=outputs)
    tokens = torch.randint(301, (3, 9))
    labels = tokens.masked_fill(torch.rand(3, 9) >= 0.6, -100)
    more = {name: torch.randint(301, (3, 9, 5)) for name in ids}
    for given in more.values():
        given[..., 0], given[::2, :, 3:] = tokens, -1

    def run(embeddings):
        return dict(model(inputs_embeds=embeddings, labels=labels, fused_lm_head=True, **more))

    def patched(embeddings):
        adapter.patch()
        try:
            return run(embeddings)
        finally:
            adapter.unpatch()

    before = served()
    assert_agrees(patched, run, lambda f, leaf: f(leaf), torch.randn(3, 9, 16))
    assert served() == before + 1
    return labels


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("outputs", [("log_probs",), ("log_probs", "entropy")])
@pytest.mark.parametrize("ids", IDS)
def test_it_gives_trls_results(family, outputs, ids):
    assert_patch_agrees(family, outputs, ids)


@pytest.mark.skipif(not HAS_VOCAB_SIZE, reason="TRL scores every row before 1.21")
@pytest.mark.parametrize("ids", IDS)
def test_the_rows_that_pad_an_output_layer_are_not_scored(ids):
    assert_patch_agrees("phi", ("log_probs", "entropy"), ids, padding=19)


def test_only_the_positions_with_a_label_are_projected(monkeypatch):
    rows, op = [], layer.linear_logprobs

    def spy(hidden, *args, **options):
        rows.append(len(hidden))
        return op(hidden, *args, **options)

    monkeypatch.setattr(layer, "linear_logprobs", spy)
    tokens, model = torch.randint(8, (3, 9)), toys.of_family("llama")
    utils.add_fused_lm_head(model, outputs=("log_probs",))
    labels = tokens.masked_fill(torch.rand(3, 9) >= 0.6, -100)
    adapter.patch()
    try:
        trainers._scoring_labels(None, lambda: model(tokens, labels=labels, fused_lm_head=True))
    finally:
        adapter.unpatch()
    assert rows == [(labels[:, 1:] != -100).sum()]


def test_the_layer_compiles_without_a_break():
    hidden, weight, targets = torch.randn(7, 8), torch.randn(37, 8), torch.randint(37, (7,))

    def logprobs(hidden):
        given = hidden, weight, None, targets, 0.7, 16, None, 1.0, ("log_probs",)
        return utils._ChunkedLogProbFunction.apply(*given)[0]

    expected, graphs = logprobs(hidden), []
    compiled = torch.compile(logprobs, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    adapter.patch()
    try:
        torch.testing.assert_close(compiled(hidden), expected)
    finally:
        adapter.unpatch()
    assert "torch.ops.rlhf_ext" in graphs[0].code


def test_a_batch_with_no_label_has_a_gradient_of_0():
    model, tokens = toys.of_family("llama"), torch.ones(2, 3, dtype=torch.long)
    utils.add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    adapter.patch()
    model(tokens, labels=-100 * tokens, fused_lm_head=True).loss.backward()
    adapter.unpatch()
    assert not model.lm_head.weight.grad.any()


def test_outputs_that_we_do_not_offer_stay_with_trl(capsys):
    model, tokens = toys.of_family("llama"), torch.randint(8, (2, 5))
    utils.add_fused_lm_head(model, outputs=("log_probs", "is_top1"))
    expected = model(tokens, labels=tokens, fused_lm_head=True)
    adapter.patch()
    for _ in range(2):
        torch.testing.assert_close(
            dict(model(tokens, labels=tokens, fused_lm_head=True)), dict(expected)
        )
    adapter.unpatch()
    said = capsys.readouterr().err
    assert said.count("ChunkedLogProbFunction runs the trainer's own code") == 1
    assert "_ChunkedLogProbFunction" in said.splitlines()[0]
    left = call_counts()["trl.ChunkedLogProbFunction"]["left"]
    assert left["the trainer also asks for is_top1"] == 2
