"""What the probe finds on a few tokens must hold for the real call, and leave no trace."""

import collections
import copy
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.ao import quantization
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.neftune import activate_neftune
from transformers.masking_utils import flash_attention_mask

from build_tools.graph import ROOT
from rlhf_ext import hf
from tests.hf.families import VOCABULARY, alone, batch, check_sharing, tiny
from tests.hf.test_logprobs import LONGROPE, assert_as_alone, assert_close, tokens_run
from tests.hf.watching import trusted
from tests.train import toys

SHARES = "each distinct prefix once"
DTYPES = [torch.float32, torch.bfloat16]


def right_padded():
    ids = torch.randint(3, VOCABULARY, (4, 14), generator=torch.Generator().manual_seed(0))
    ids[:, :6] = ids[0, :6]
    return ids, (torch.arange(14) < torch.tensor([[14], [9], [12], [7]])).long()


@pytest.mark.parametrize("kind", ["opt", "gpt2", "llama"])
@torch.no_grad()
def test_a_caller_that_pads_on_the_left_gets_the_models_own_positions(kind):
    assert check_sharing(tiny(kind))


@pytest.mark.parametrize("kind", ["opt", "gpt2", "mistral"])
@pytest.mark.parametrize("mask", ["holes", "packed"])
@torch.no_grad()
def test_a_callers_mask_with_holes_or_with_numbers(kind, mask):
    model, (ids, attended, _) = tiny(kind), batch()
    attended[:, 14:17] *= 0 if mask == "holes" else 2
    expected = model.base_model(ids, attention_mask=attended, use_cache=False)[0][attended > 0]
    with hf.sharing(model):
        found = model.base_model(ids, attention_mask=attended, use_cache=False)[0][attended > 0]
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["attention_mask", "loss_mask"])
@pytest.mark.parametrize(
    "row", [[1, 1, 1, 2, 2, 2], [-100, -100, 1, 1, 0, 1], [1, 0.5, 1, 1, 1, 1]]
)
def test_a_mask_that_is_not_flags_is_refused(name, row):
    with pytest.raises(ValueError, match=f"{name} must hold only 0 and 1, got (2|-100|0.5)"):
        hf.logprobs(tiny("llama"), torch.ones(1, 6).long(), **{name: torch.tensor([row])})


def test_an_images_tokens_are_refused_in_a_prompt_and_scored_in_a_response():
    model, response = tiny("gemma3", image_token_index=50), torch.arange(8)[None] >= 4
    for row in ([5, 50, 6, 7, 8, 9, 10, 11], [5, 50, 50, 50, 8, 9, 10, 11]):
        for mask in (response, None):
            with pytest.raises(ValueError, match="the model's image token, 50"):
                hf.logprobs(model, torch.tensor([row]), None, mask)
    later = (
        torch.tensor([[5, 6, 7, 50, 50, 9, 10, 11]]),
        None,
        torch.tensor([[0, 1, 1, 0, 0, 0, 1, 1]]),
    )
    with pytest.raises(ValueError, match="the model's image token, 50"):
        hf.divergence(model, model, *later)
    ids = torch.tensor([[5, 6, 7, 8, 50, 50, 10, 11]])
    assert_as_alone(model, (ids, torch.ones_like(ids), response))


def test_the_trainer_refuses_a_prompt_with_an_images_token_before_its_first_step():
    (model := toys.model()).config.image_token_id = toys.DOG
    with pytest.raises(ValueError, match=r"'a dog'\): it holds the model's image token, dog"):
        toys.trainer_of(model).train(toys.PROMPTS)
    assert toys.trainer_of(model).rollout(["cat"] * 16).tokens.eq(toys.DOG).any()


def smoothed(states):
    return states + nn.functional.pad(states, (0, 0, 1, -1))


def from_column(first):
    return lambda states: states + (torch.arange(states.shape[1]) >= first)[:, None]


def centred(states):
    return states - states.mean(1, keepdim=True)


@pytest.mark.parametrize("change", [smoothed, from_column(3), from_column(20), centred])
@pytest.mark.parametrize("how", ["hook", "forward", "module", "class", "global", "head"])
@pytest.mark.mostly_slow
def test_the_users_code_that_is_added_after_the_first_call(monkeypatch, request, how, change):
    model = tiny("llama")
    assert SHARES in hf.explain(model)
    mlp = model.model.layers[0].mlp
    usual, of_class = mlp.forward, type(mlp).forward

    class Changed(nn.Sequential):
        def forward(self, states):
            return change(super().forward(states))

    if how == "hook":
        mlp.register_forward_hook(lambda _, __, states: change(states))
    elif how == "forward":
        mlp.forward = torch.enable_grad()(lambda states: change(usual(states)))
    elif how == "module":
        model.model.layers[0].mlp = Changed(mlp).eval()
    elif how == "class":
        monkeypatch.setattr(type(mlp), "forward", lambda *args: change(of_class(*args)))
    elif how == "global":
        register = nn.modules.module.register_module_forward_hook
        request.addfinalizer(register(lambda m, _, x: change(x) if m is mlp else x).remove)
    else:
        model.lm_head.register_forward_hook(lambda _, __, x: x * change(torch.ones_like(x) + x / 9))
    assert_as_alone(model)
    assert "code of yours" in hf.explain(model)


def test_the_trainer_heeds_a_hook_that_is_added_after_it_was_made():
    trainer = toys.trainer_of(model := toys.model(0.3), max_response_tokens=4, stop_at_eos=False)
    rollout = trainer.rollout(toys.PROMPTS[:1] * 4)
    model.transformer.h[0].mlp.register_forward_hook(lambda _, __, states: smoothed(states))
    ids = torch.cat([rollout._episodes.prompt_tokens, rollout.tokens], 1)
    expected = alone(model, ids, torch.ones_like(ids), torch.ones_like(ids))[:, -4:]
    assert_close(trainer._models.policy.logprobs(rollout._episodes), expected)


def test_a_scale_that_is_changed_on_the_model_itself():
    assert_as_alone(model := tiny("cohere"))
    model.logit_scale = 2.0
    assert_as_alone(model)


def with_a_small_second_numbering(model):
    """Makes the model depend a little on the index in its row, as only float32 can show."""
    usual = model.transformer.wpe.weight.detach()
    model.transformer.drop = nn.Sequential(nn.Identity()).eval()
    hook = lambda _, __, states: states + 0.02 * usual[: states.shape[1]].to(states)  # noqa: E731
    model.transformer.drop.register_forward_hook(trusted(hook))
    return model


@pytest.mark.parametrize("first", ["cast", "autocast"])
def test_a_verdict_in_bfloat16_is_not_used_in_float32(first):
    model = with_a_small_second_numbering(tiny("gpt2"))
    with torch.autocast("cpu", torch.bfloat16, first == "autocast"):
        hf.explain(model.bfloat16() if first == "cast" else model)
    assert_as_alone(model.float())


def test_a_verdict_on_a_nan_weight_is_not_kept():
    model = tiny("llama")
    weight = model.model.layers[0].mlp.up_proj.weight.detach()
    weight[0, 0] = torch.nan
    ids, attended, scored = batch()
    assert hf.logprobs(model, ids, attended, scored)[scored == 1].isnan().all()
    weight[0, 0] = 0
    assert SHARES in hf.explain(model)


@pytest.mark.parametrize("kind", ["roberta", "bart", "cpmant"])
def test_bfloat16_gets_the_verdict_of_float32(kind):
    def verdict(model):
        try:
            return hf.explain(model)
        except ValueError as error:
            return str(error)

    model = tiny(kind, **{"init_std": 0.02} if kind == "cpmant" else {})
    for name, weight in model.named_parameters():
        if "position" in name:
            weight.data *= 0.02
    wide = verdict(model)
    assert SHARES not in wide
    assert verdict(model.bfloat16()) == wide


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_attention_that_aligns_a_short_query_with_the_first_keys(dtype):
    def attend(module, query, key, value, mask, scaling, **options):
        sdpa = nn.functional.scaled_dot_product_attention
        return sdpa(query, key, value, is_causal=True, scale=scaling).transpose(1, 2), None

    AttentionInterface.register("top_left", attend)
    AttentionMaskInterface.register("top_left", flash_attention_mask)
    model = tiny("llama", attention="top_left", initializer_range=0.02).to(dtype)
    assert "does not align a short query" in hf.explain(model)
    assert_as_alone(model.float())


class RunningMaximum(nn.Module):
    def __init__(self):
        super().__init__()
        self.largest, self.calls = torch.tensor(0.0), 0

    def forward(self, states):
        self.largest, self.calls = self.largest.maximum(states.detach().max()), self.calls + 1
        return states


class OverFeatures(nn.BatchNorm1d):
    def forward(self, states):
        return super().forward(states.flatten(0, 1)).view_as(states)


def with_statistics(how):
    """A model, and a function that gives the statistics that it has gathered."""
    torch.manual_seed(0)
    model = tiny("llama").train()
    layer = model.model.layers[0]
    if how == "hook":
        observer, sizes = quantization.MinMaxObserver(), []
        layer.mlp.register_forward_hook(lambda _, __, x: sizes.append(observer(x).shape))
        return model, lambda: [observer.state_dict(), torch.tensor(sizes)]
    if how == "maximum":
        layer.mlp = nn.Sequential(layer.mlp, kept := RunningMaximum())
        return model, lambda: [kept.largest, kept.calls]
    if how == "qat":
        layer.mlp.qconfig = model.lm_head.qconfig = quantization.get_default_qat_qconfig()
        quantization.prepare_qat(model, inplace=True)
    else:
        added = quantization.MinMaxObserver() if how == "observer" else OverFeatures(32)
        layer.mlp = nn.Sequential(layer.mlp, added)
    return model, lambda: dict(model.named_buffers())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["observer", "maximum", "batch norm", "qat", "hook"])
def test_statistics_are_those_of_the_users_batch(how):
    (model, found), (twin, expected) = with_statistics(how), with_statistics(how)
    ids, attended = right_padded()
    own = twin(ids, attention_mask=attended).logits[:, :-1].log_softmax(-1)
    own = own.gather(-1, ids[:, 1:, None])[..., 0] * attended[:, 1:]
    assert_close(hf.logprobs(model, ids, attended)[:, 1:], own)
    assert_close(found(), expected())


def test_a_hooks_counter_and_stored_output_are_left_as_they_were():
    model, calls, kept = tiny("llama"), collections.Counter(earlier=1), {}
    model.model.register_forward_hook(lambda _, __, y: calls.update(now=1) or kept.update(y=y))
    model(right_padded()[0])
    hf.logprobs(model, *right_padded())
    assert calls == {"earlier": 1, "now": 2}


def test_neftunes_noise_is_the_models_own():
    model, (ids, attended) = tiny("llama").train(), right_padded()
    hf.explain(model)
    activate_neftune(model, 5.0)
    torch.manual_seed(1)
    own = model(ids, attention_mask=attended).logits[:, :-1].log_softmax(-1)
    own = own.gather(-1, ids[:, 1:, None])[..., 0] * attended[:, 1:]
    torch.manual_seed(1)
    assert_close(hf.logprobs(model, ids, attended)[:, 1:], own)
    assert SHARES in hf.explain(model.eval())


@pytest.mark.parametrize("part", ["self_attn", "mlp"])
def test_a_compiled_part_under_checkpointing(part):
    model = tiny("llama").train()
    model.gradient_checkpointing_enable()
    plain = copy.deepcopy(model)
    for layer in model.model.layers:
        getattr(layer, part).compile(backend="aot_eager")
    hf.logprobs(model, *batch()).sum().backward()
    hf.logprobs(plain, *batch()).sum().backward()
    assert_close(*([w.grad for w in m.parameters()] for m in (model, plain)))


def test_layerdrop_that_drops_every_layer():
    model = tiny("opt", layerdrop=1.0, dropout=0.0).train()
    assert_as_alone(model)


@pytest.mark.parametrize("share", [True, False])
def test_cudnns_attention_is_off_on_every_path_and_in_recomputation(monkeypatch, share):
    attend, allowed = nn.functional.scaled_dot_product_attention, set()

    def noting(*args, **kwargs):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", noting)
    model = tiny("mistral").train()
    model.gradient_checkpointing_enable()
    given = batch() if share else [torch.randint(VOCABULARY, (3, 20))]
    hf.logprobs(model, *given, share_prefixes=share).sum().backward()
    assert allowed == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("key_heads", "dtype", "capability", "gets_a_mask"),
    [
        (1, torch.float32, (9, 0), True),
        (1, torch.float16, (7, 5), True),
        (1, torch.bfloat16, (8, 0), False),
        (2, torch.float32, (7, 5), False),
    ],
)
def test_grouped_queries_get_a_mask_where_cuda_has_no_kernel_for_them(
    monkeypatch, key_heads, dtype, capability, gets_a_mask
):
    from rlhf_ext.hf._attention import causal_only

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    config = SimpleNamespace(num_attention_heads=2, num_key_value_heads=key_heads)
    options = {"config": config, "dtype": dtype, "device": "cuda", "allow_is_causal_skip": True}
    assert causal_only(dict, **options)["allow_is_causal_skip"] != gets_a_mask


@pytest.mark.gpu
@pytest.mark.parametrize("share", [True, False])
def test_no_grouped_queries_reach_sdpa_in_float32(monkeypatch, share):
    model, grouped = tiny("llama", num_key_value_heads=1).cuda(), set()
    hf.explain(model)
    attend = nn.functional.scaled_dot_product_attention

    def noting(query, key, *args, **kwargs):
        grouped.add(query.shape[1] != key.shape[1])
        return attend(query, key, *args, **kwargs)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", noting)
    hf.logprobs(model, *batch(device="cuda") if share else [torch.randint(9, (3, 20)).cuda()])
    assert grouped == {False}


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_flex_attention_gets_the_calls_of_the_models_own_forward(monkeypatch):
    from transformers.integrations import flex_attention

    compiled, attend = [], flex_attention.compile_friendly_flex_attention

    def noting(query, key, *args, **kwargs):
        if torch._dynamo.eval_frame._stance.stance != "force_eager":
            compiled.append((query.shape, key.shape))
        with torch.compiler.set_stance("force_eager"):  # Compiling would take a minute.
            return attend(query, key, *args, **kwargs)

    monkeypatch.setattr(flex_attention, "compile_friendly_flex_attention", noting)
    usual = transformers.masking_utils.create_block_mask
    eager_mask = lambda **options: usual(**options | {"_compile": False})  # noqa: E731
    monkeypatch.setattr(transformers.masking_utils, "create_block_mask", eager_mask)
    model, (ids, attended) = tiny("llama", attention="flex_attention"), right_padded()
    own = model(ids, attention_mask=attended, use_cache=False).logits[:, :-1].log_softmax(-1)
    expected, compiled[:] = list(compiled), []
    found = hf.logprobs(model, ids, attended)[:, 1:]
    assert compiled == expected
    assert_close(found, own.gather(-1, ids[:, 1:, None])[..., 0] * attended[:, 1:])


def test_an_old_transformers_is_named(monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr("transformers.__version__", "5.3.0")
    with pytest.raises(ValueError, match=r"needs transformers 5\.4 or later, got 5\.3\.0"):
        hf.explain(model)
    assert '"transformers>=5.4"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("wrapper", ["ZeRO-3", "FSDP1"])
@torch.no_grad()
def test_the_ranks_agree_on_the_number_of_passes(monkeypatch, wrapper):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = tiny("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=18)
    if wrapper == "ZeRO-3":
        next(model.parameters()).ds_process_group = "theirs"
    else:  # A real one needs an accelerator. This one is not run, but is among the modules.
        nn.Module.__init__(unit := FullyShardedDataParallel.__new__(FullyShardedDataParallel))
        unit._fsdp_wrapped_module, unit.process_group = nn.Identity(), "theirs"
        unit.training_state, model.model.unit = None, unit
    hf.explain(model)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(
        dist, "all_reduce", lambda most, op, group: most.fill_({"theirs": 20}[group])
    )
    assert len(tokens_run(model, *batch())) == 20


def test_the_docs_way_to_turn_dropout_off_keeps_checkpointing():
    page = (ROOT / "docs" / "models.md").read_text("utf-8")
    (advice,) = [x for x in re.findall(r"```python\n(.*?)```", page, re.S) if "Dropout" in x]
    model = tiny("gpt2").train()
    model.gradient_checkpointing_enable()
    exec(advice, {"model": model, "torch": torch})
    assert SHARES in hf.explain(model)
    calls = []
    model.transformer.h[0].attn.register_forward_hook(trusted(lambda *_: calls.append(1)))
    loss = hf.logprobs(model, *batch()).sum()
    calls.clear()
    loss.backward()
    assert calls
