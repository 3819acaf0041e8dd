"""`hf` gives the values and the gradients of each row alone, whatever the model."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import flash_attention_mask

from rlhf_ext import hf, reference
from rlhf_ext.hf import _blocks, _probe
from tests.hf.families import VOCABULARY, alone, batch, own_logprobs, tiny
from tests.hf.watching import trusted, watching

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHARED = "gpt2 llama qwen2 qwen3 mistral gemma2 gemma3_text phi3 olmo2 cohere granite gpt_neox"
SHARED = [*SHARED.split(), "mixtral", "gpt_oss"]


def with_gradients(model, *results):
    """The results, and the gradients of a fixed mixture of them."""
    weighted = (x * torch.arange(x.numel()).cos().view_as(x).to(x) for x in results)
    model.zero_grad()
    (sum(x.sum() for x in weighted) / 100).backward()
    grads = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    assert any(grad.any() for grad in grads.values())
    return [x.detach() for x in results], grads


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def assert_as_alone(model, given=None, **options):
    given = given or batch(device=next(model.parameters()).device)
    expected = with_gradients(model, alone(model, *given, 0.7))
    found = hf.logprobs(model, *given, temperature=0.7, **options)
    assert_close(with_gradients(model, found), expected)


def tokens_run(model, *given, **options):
    hf.explain(model)
    with watching(model) as shapes:
        hf.logprobs(model, *given, **options)
    return [shape.numel() for shape in shapes]


def with_lora(model, **options):
    options = {"target_modules": "all-linear"} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", [*SHARED, "mamba"])
@pytest.mark.mostly_slow
def test_values_and_gradients(kind, recompute):
    model = tiny(kind)
    if recompute:
        for name in ("attn_pdrop", "resid_pdrop", "embd_pdrop") if kind == "gpt2" else ():
            setattr(model.config, name, 0.0)
        model = type(model)(model.config).train()
        model.gradient_checkpointing_enable()
    assert ("each distinct prefix once" in hf.explain(model)) == (kind in SHARED)
    assert "is fused" in hf.explain(model)
    assert_as_alone(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("share", [True, False])
def test_each_attention_with_grouped_keys_and_a_window(device, attention, share):
    model = tiny("mistral", attention=attention, num_key_value_heads=1).to(device)
    assert_as_alone(model, share_prefixes=share)


def test_reentrant_checkpointing():
    model = tiny("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_as_alone(model)


def test_an_attention_that_takes_no_mask_as_flash_attention_does():
    def attend(module, query, key, value, mask, scaling, sliding_window, **options):
        assert mask is None or mask.all()
        keys = torch.arange(key.shape[2])
        behind = keys[-query.shape[2] :, None] - keys
        allowed = (behind >= 0) & (behind < sliding_window)
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(query, key, value, allowed, scale=scaling).transpose(1, 2), None

    AttentionInterface.register("maskless", attend)
    AttentionMaskInterface.register("maskless", flash_attention_mask)
    model = tiny("mistral", attention="maskless")
    assert "each distinct prefix once" in hf.explain(model)
    assert_as_alone(model)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
    ],
)
def test_lora(options, fused):
    model = tiny("granite", logits_scaling=3.0)
    assert "is fused, with a scale of 0.333" in hf.explain(model)  # Which must not be remembered.
    model = with_lora(model, **options)
    assert "each distinct prefix once" in hf.explain(model)
    assert ("is fused" in hf.explain(model)) == fused
    assert_as_alone(model)
    with model.disable_adapter(), torch.no_grad():
        assert_close(hf.logprobs(model, *batch()), alone(model, *batch()))


@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
@pytest.mark.filterwarnings("ignore:Position ids")
def test_soft_prompts(method):
    model = peft.get_peft_model(tiny("llama"), method(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with model.eval().disable_adapter():  # A reference's pass may well come first.
        assert_as_alone(model.requires_grad_())
    assert_as_alone(model)


def test_logits_that_are_changed_outside_the_model_after_the_first_call():
    def doubled(output):
        output.logits = 2 * output.logits
        return output

    assert_as_alone(model := tiny("llama"))
    with model.register_forward_hook(lambda _, __, output: doubled(output)):
        assert_as_alone(model)
    forward, model.forward = model.forward, lambda *a, **k: doubled(doubled(forward(*a, **k)))
    assert_as_alone(model)


def test_a_head_that_changes_after_the_first_call():
    model = tiny("gemma2")
    assert_as_alone(model)
    model.config.final_logit_softcapping = 0.5
    assert_as_alone(model)
    model.gain = torch.nn.Parameter(torch.tensor(1.5))
    model.lm_head.register_forward_hook(lambda _, __, logits: model.gain * logits)
    assert "is fused" not in hf.explain(model)
    assert_as_alone(model)


def test_a_model_that_names_no_output_layer():
    model = tiny("llama")
    model.get_output_embeddings = lambda: None
    assert "logits of all tokens" in hf.explain(model)
    assert_as_alone(model)


@pytest.mark.parametrize("device", DEVICES)
def test_the_entropy(device):
    model, given = tiny("gemma2", final_logit_softcapping=2.0).to(device), batch(device=device)
    table = own_logprobs(model, *given)
    expected = with_gradients(model, -(table.exp() * table).sum(-1))
    logprobs, entropy = hf.logprobs_and_entropy(model, *given)
    assert_close(logprobs, alone(model, *given))
    assert_close(with_gradients(model, entropy), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "student", "teacher"),
    [("reverse_kl", "llama", "gemma2"), ("jsd", "bloom", "cohere"), ("forward_kl", "gpt2", "lora")],
)
def test_divergences(device, kind, student, teacher):
    model, given = tiny(student).to(device), batch(device=device)
    if teacher == "lora":
        teacher = with_lora(tiny("llama"), target_modules=["lm_head"]).to(device)
    else:
        teacher = tiny(teacher, hidden_size=48).to(device)
    tables = [own_logprobs(m, *given, 0.7) for m in (model, teacher)]
    plain = reference.token_divergence(tables[0], tables[1].detach(), kind=kind, beta=0.3)
    expected = with_gradients(model, plain)
    found = hf.divergence(model, teacher, *given, kind=kind, beta=0.3, temperature=0.7)
    assert_close(with_gradients(model, found), expected)
    assert all(weight.grad is None for weight in teacher.parameters())


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_with_holes_in_both_masks(monkeypatch, seed):
    torch.manual_seed(seed)
    monkeypatch.setattr(_blocks, "_CALL_ON_CPU", seed % 3 * 100)
    monkeypatch.setattr(_blocks, "MOST_QUERIES", 4 + seed)
    monkeypatch.setattr(_blocks, "_LONG_PREFIX", seed)
    ids = 3 + (torch.rand(9, 20) < 0.1).long()
    attended = (torch.rand(9, 20) < 0.9) & (torch.arange(20) <= torch.randint(20, (9, 1)))
    attended[:, 0], scored = True, torch.rand(9, 20) < 0.6
    model = tiny("mistral")
    assert_as_alone(model, (ids.masked_fill(~attended, -100), attended.float(), scored))

    prefixes = set()
    for row, seen, wanted in zip(ids, attended, scored, strict=True):
        last = max(wanted[seen].nonzero().flatten().tolist(), default=0)
        prefixes |= {tuple(row[seen][: n + 1].tolist()) for n in range(last)}
    assert tokens_run(model, ids, attended, scored) == [len(prefixes)]


def test_attention_repeats_no_query_of_a_prompt_and_its_masks_are_one_rows(monkeypatch):
    model, calls = tiny("llama"), []
    hf.explain(model)
    attend = torch.nn.functional.scaled_dot_product_attention

    def noting(query, key, value, attn_mask, **options):
        calls.append((query.shape[::2], getattr(attn_mask, "shape", None)))
        return attend(query, key, value, attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    ids = torch.randint(VOCABULARY, (2, 257)).repeat(8, 1)
    ids = torch.cat([ids, torch.arange(16)[:, None].expand(16, 33)], 1)
    hf.logprobs(model, ids)
    assert set(calls) == {((2, 289), None), ((14, 32), (1, 1, 32, 289))}


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (3, 1), (3, 5)])
def test_nothing_to_score_gives_zeros_and_zero_gradients(shape):
    model, ids = tiny("llama"), torch.ones(shape, dtype=torch.long)
    for found in (
        hf.logprobs(model, ids, None, 0 * ids),
        hf.divergence(model, tiny("gpt2"), ids, 0 * ids),
    ):
        assert torch.equal(found, torch.zeros(shape))
        found.sum().backward()
        assert not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("how", ["module", "function", "lora", "jitter"])
def test_with_dropout_on_no_row_shares_and_none_is_padded(how):
    model = {
        "module": lambda: tiny("gpt2"),
        "function": lambda: tiny("llama", attention_dropout=0.1),
        "lora": lambda: with_lora(tiny("llama"), lora_dropout=0.01),
        "jitter": lambda: tiny("mixtral", router_jitter_noise=0.01),
    }[how]().train()
    state, modes = torch.get_rng_state(), [m.training for m in model.modules()]
    assert "dropout or noise" in hf.explain(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert [m.training for m in model.modules()] == modes
    ids, attended, scored = batch()
    assert tokens_run(model, ids, attended, scored) == [attended.sum() - len(ids)]
    assert tokens_run(model.eval(), ids, attended, scored)[0] < attended.sum() / 2


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 18}),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 18}),
        ("llama4_text", {"floor_scale": 20, "attn_scale": 5.0}),
        ("llama4_text", {"floor_scale": 1000}),  # Its chunks are shorter than the rows.
        ("deepseek_v32", {}),
    ],
)
@torch.no_grad()
def test_what_only_longer_rows_show(kind, options):
    model, given = tiny(kind, **options), batch()
    # Dynamic RoPE remembers the rows before.
    rows = [alone(copy.deepcopy(model), *(x[i, None] for x in given)) for i in range(len(given[0]))]
    assert_close(hf.logprobs(model, *given), torch.cat(rows))


def test_experts_with_a_capacity_see_one_whole_row_at_a_time():
    model, given = tiny("mixtral"), batch()
    model.config.expert_capacity = 64
    assert tokens_run(model, *given) == sorted(given[1].sum(1).tolist())


@pytest.mark.parametrize("source", ["states", "ids"])
def test_a_leak_that_rounding_would_hide_is_found(source):
    model = tiny("llama").bfloat16()

    def leak(_, args, states):
        before = states if source == "states" else args[0][..., None] % 2
        return states + 0.002 * torch.nn.functional.pad(before, (0, 0, 1, -1)).to(states)

    assert "each distinct prefix once" in hf.explain(copy.deepcopy(model))
    where = model.model.embed_tokens if source == "ids" else model.model.layers[0].mlp
    where.register_forward_hook(trusted(leak))
    assert "mixes positions outside attention" in hf.explain(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_as_the_models_own_logits(device, autocast):
    model, given = tiny("llama").bfloat16().float().to(device), batch(device=device)
    exact = alone(model, *given)
    model = model if autocast else model.bfloat16()
    with torch.autocast(device, torch.bfloat16, autocast):
        found, own = hf.logprobs(model, *given), alone(model, *given)
        assert "each distinct prefix once" in hf.explain(model)
    assert found.dtype == torch.float32
    assert (found - exact).norm() < 1.1 * (own - exact).norm()
    found.sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_two_calls_before_one_backward_and_generate_between_them():
    model = tiny("llama").train()
    model.gradient_checkpointing_enable()
    prompt, config = torch.tensor([[5, 6, 7]]), model.config.to_dict()
    expected = with_gradients(model, alone(model, *batch(0)), alone(model, *batch(1)))
    text = model.generate(prompt, max_new_tokens=5)
    first = hf.logprobs(model, *batch(0))
    assert torch.equal(model.generate(prompt, max_new_tokens=5), text)
    assert_close(with_gradients(model, first, hf.logprobs(model, *batch(1))), expected)
    assert model.config.to_dict() == config
    assert not model.lm_head._forward_hooks | model.lm_head._forward_pre_hooks


def test_threads_that_are_inside_the_model_at_once():
    model, meeting = tiny("llama"), threading.Barrier(3, timeout=30)
    ids = batch()[0]
    expected = [alone(model, *batch(0)), alone(model, *batch(1)), model(ids).logits]
    hf.explain(model)
    for part in (model.model.embed_tokens, model.model.norm, model.lm_head):
        part.register_forward_pre_hook(trusted(lambda *_: (meeting.wait() and None) or None))
    known = _probe._verdicts[model]
    known["path", _probe.Model(model).signature()] = next(iter(known.values()))
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(hf.logprobs, model, *batch(seed)) for seed in (0, 1)]
        calls.append(pool.submit(lambda: model(ids).logits))
        assert_close([call.result() for call in calls], expected)


@pytest.mark.parametrize("part", ["whole", "layers"])
@pytest.mark.slow
def test_a_compiled_model(part):
    model, given = tiny("llama"), batch()
    expected = alone(model, *given)
    for layer in model.model.layers if part == "layers" else ():
        layer.compile(backend="eager")
    compiled = torch.compile(model, backend="eager", fullgraph=True) if part == "whole" else model
    assert_close(hf.logprobs(compiled, *given), expected)
    ids = given[0]
    assert_close(compiled(ids, use_cache=False).logits, model(ids).logits)


def test_the_first_call_may_be_in_inference_mode():
    model = tiny("llama")
    with torch.inference_mode():
        found = hf.logprobs(model, *batch())
    assert_close(found, alone(model, *batch()))
    assert_as_alone(model)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model": "gpt2"}, TypeError, "model must be a loaded causal LM"),
        ({"model": lambda: tiny("llama").model}, TypeError, "with its output layer"),
        ({"model": lambda: tiny("bert", is_decoder=False)}, ValueError, "sees the tokens that"),
        ({"input_ids": [[1, 2]]}, TypeError, "input_ids must be a tensor of integers"),
        ({"input_ids": torch.ones(5).long()}, ValueError, r"input_ids must be \[B, T\]"),
        ({"input_ids": torch.tensor([[1, 61]])}, ValueError, "from 0 to 60 where attended, got 61"),
        ({"loss_mask": torch.ones(2, 4)}, ValueError, "loss_mask must have the shape"),
        ({"temperature": 0.0}, ValueError, "temperature"),
    ],
)
def test_bad_arguments(change, error, words):
    change = {name: x() if callable(x) else x for name, x in change.items()}
    with pytest.raises(error, match=words):
        hf.logprobs(**{"model": tiny("llama"), "input_ids": torch.ones(2, 5).long()} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
@pytest.mark.parametrize("shares", [True, False])
def test_one_wait_for_the_device(kind, shares):
    from benchmarks.waits import counting_waits

    model = tiny(kind).cuda()
    given = batch(device="cuda") if shares else [torch.randint(VOCABULARY, (4, 40)).cuda()]
    hf.logprobs(model, *given)
    with counting_waits() as count:
        hf.logprobs(model, *given).sum().backward()
        assert count() == 1


def test_an_encoder_is_refused_in_bfloat16_too():
    model = tiny("bert", is_decoder=False, initializer_range=0.02).bfloat16()
    with pytest.raises(ValueError, match="must be causal"):
        hf.explain(model)
