"""Convolutions and scans over a prefix tree give what each row alone does."""

import pytest
import torch
import transformers
from packaging.version import Version
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_next import modeling_qwen3_next

from rlhf_ext import hf
from rlhf_ext.hf import _recurrence
from tests.hf.families import batch, tiny
from tests.hf.test_logprobs import DEVICES, assert_as_alone, tokens_run, with_lora


def remembering(kind):
    """A tiny model whose states fade slowly, so that a token far back still counts."""
    model = tiny(kind)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", ["plain", "lora", "recomputing"])
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "mamba2", "kimi_linear"])
@pytest.mark.mostly_slow
def test_values_and_gradients(monkeypatch, device, kind, how):
    if kind in ("lfm2", "mamba2") and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("this release may not hand its keyword arguments to the convolution")
    monkeypatch.setattr(_recurrence, "_SHORTEST_LANE", 4)
    model = remembering(kind).to(device)
    if how == "recomputing":
        model.train().gradient_checkpointing_enable()
    if how == "lora":
        model = with_lora(model, target_modules=r".*\.(in_proj\w*|q_proj)")
    assert "each distinct prefix once" in hf.explain(model)
    assert tokens_run(model, *batch()) == tokens_run(tiny("llama"), *batch())
    assert_as_alone(model)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba"])
@pytest.mark.mostly_slow
def test_random_trees(monkeypatch, kind, seed):
    torch.manual_seed(seed)
    monkeypatch.setattr(_recurrence, "_SHORTEST_LANE", 1 + seed)
    ids = 3 + (torch.rand(7, 24) < 0.06).long()
    attended = torch.arange(24) <= torch.randint(1, 24, (7, 1))
    assert_as_alone(remembering(kind), (ids, attended, attended), share_prefixes=seed > 0)


def test_a_scan_reads_a_prompt_once(monkeypatch):
    model, usual, shapes = tiny("qwen3_next"), modeling_qwen3_next.torch_chunk_gated_delta_rule, []

    def noting(query, *args, **kwargs):
        shapes.append(query.shape[:2])
        return usual(query, *args, **kwargs)

    monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", noting)
    ids = torch.cat([torch.randint(60, (1, 40)).expand(4, -1), torch.arange(36).view(4, 9)], 1)
    hf.explain(model)
    shapes.clear()
    hf.logprobs(model, ids)
    assert shapes == [(1, 40), (4, 8)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [lambda _: None, torch.Tensor.detach])
def test_a_kernel_that_drops_the_state_or_its_gradient_is_passed_by(monkeypatch, fault, dtype):
    usual = modeling_qwen3_next.torch_chunk_gated_delta_rule

    def kernel(*args, initial_state, **kwargs):
        given = None if initial_state is None else fault(initial_state)
        return usual(*args, initial_state=given, **kwargs)

    monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", kernel)
    assert "its scan does not go on from a given state" in hf.explain(tiny("qwen3_next").to(dtype))


def test_a_kernel_for_the_whole_mixer_is_passed_by(monkeypatch):
    model, calls = tiny("mamba2").train(), []

    def kernel(*_, **__):
        calls.append(None)

    monkeypatch.setattr(modeling_mamba2, "mamba2_split_conv1d_scan_combined", kernel)
    hf.explain(model)
    assert calls
    calls.clear()
    hf.logprobs(model, *batch())
    assert not calls


def test_a_kernel_that_is_unknown_and_runs_only_in_training_is_found(monkeypatch):
    usual = modeling_mamba2.mamba2_scan_forward

    def scan(mixer, *args, **kwargs):
        return usual(mixer, *args, **{} if mixer.training else kwargs)

    monkeypatch.setattr(modeling_mamba2, "mamba2_scan_forward", scan)
    model = tiny("mamba2")
    assert "each distinct prefix once" in hf.explain(model)
    assert "mixes positions outside attention" in hf.explain(model.train())
    assert_as_alone(model)
