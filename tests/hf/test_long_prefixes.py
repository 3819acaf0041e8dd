"""What is kept for backward grows with the prefix tree, and not with the rows."""

import pytest
import torch

from rlhf_ext import hf
from rlhf_ext.hf import _blocks
from tests.hf.families import VOCABULARY, tiny
from tests.hf.test_logprobs import DEVICES, assert_as_alone


def group(prefix, rows, response):
    ids = torch.randint(VOCABULARY, (rows, prefix + response))
    ids[1:, :prefix] = ids[0, :prefix]
    scored = (torch.arange(prefix + response) >= prefix).expand_as(ids)
    return ids, torch.ones_like(ids), scored


def kept_for_backward(model, *given, **options):
    """The bytes of each storage that autograd saves, less the weights."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hf.explain(model)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        result = hf.logprobs(model, *given, **options)
    assert result.requires_grad
    for weight in model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return list(kept.values())


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("prefix", [400, 2000])
def test_many_short_responses_keep_little_more_than_one_row(kind, prefix):
    model = tiny(kind)
    one, many = (sum(kept_for_backward(model, *group(prefix, n, prefix // 200))) for n in (1, 16))
    assert (
        many < (1.3 if kind == "llama" else 1.3 + 16 * 64 / prefix) * one
    )  # A scan's chunk is 64.


@pytest.mark.parametrize("kind", ["llama", "mistral"])  # The second has a window.
@pytest.mark.parametrize("prefix", [500, 1600])
def test_two_long_rows_keep_less_than_without_sharing_and_no_square(kind, prefix):
    model, given = tiny(kind), group(prefix, 2, 3000 - prefix + 2 * (prefix > 1000))
    given[1][1, -400:] = 0
    shared, apart = (kept_for_backward(model, *given, share_prefixes=x) for x in (True, False))
    assert sum(shared) < sum(apart)
    assert max(shared) < 3000**2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("kind", "attention"), [("llama", "sdpa"), ("gemma3_text", "sdpa"), ("gpt_oss", "eager")]
)
def test_blocks_that_are_cut_up_and_folded(monkeypatch, device, kind, attention, recompute):
    for name, value in {"MOST_QUERIES": 16, "_LONG_PREFIX": 8, "_COPIED_KEYS": 1}.items():
        monkeypatch.setattr(_blocks, name, value)
    model = tiny(kind, attention=attention, num_key_value_heads=1).to(device)
    if recompute:
        model.train().gradient_checkpointing_enable()
    ids, attended, scored = map(torch.cat, zip(group(40, 7, 6), group(26, 3, 20), strict=True))
    attended[1, -2:] = attended[2, -4:] = attended[8, -5:] = 0
    assert_as_alone(model, [x.to(device) for x in (ids, attended, scored)])


def test_a_long_prefix_is_not_copied_for_each_row(monkeypatch):
    model, keys = tiny("llama"), []
    hf.explain(model)
    attend = torch.nn.functional.scaled_dot_product_attention

    def noting(query, key, *args, **options):
        keys.append(key.shape[0] * key.shape[2])
        return attend(query, key, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    hf.logprobs(model, *group(1000, 32, 8))
    assert sum(keys) < len(model.model.layers) * 2 * (1000 + 32 * 8)
