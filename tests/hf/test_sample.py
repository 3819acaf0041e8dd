"""`hf.sample` draws from each row's own distribution, however the rows are batched and cached."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import DynamicCache, GenerationConfig
from transformers.models.gemma2 import modeling_gemma2

from rlhf_ext import _backend, hf, reference
from rlhf_ext.hf.sampling import _drawing, _graph, _shared
from tests import launching
from tests.hf.families import VOCABULARY, alone, own_logprobs, prompts, tiny
from tests.hf.test_logprobs import DEVICES, LONGROPE, with_lora
from tests.hf.watching import trusted, watching
from tests.lm.templates import tokenizer_of
from tests.train import toys

OURS = "Sampling keeps each prefix once"
# About one token in eight ends a response.
USUAL = {"max_new_tokens": 14, "num_samples": 3, "eos_token_id": list(range(3, 11)), "seed": 0}


@pytest.fixture(params=["on the host", "as on a device"])
def waits(request, monkeypatch):
    """Whether looking at a tensor is taken to cost a wait."""
    if request.param == "as on a device":
        monkeypatch.setattr(_backend, "on_host", lambda _: False)
    return request.param == "as on a device"


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5)


def assert_as_alone(model, device="cpu", **options):
    samples = hf.sample(model, *prompts(device), **USUAL | {"temperature": 0.7} | options)
    with torch.no_grad():
        assert_close(samples.logprobs, alone(model.eval(), *samples[:3], 0.7))
    return samples


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "options", "cache"),
    [
        ("gpt2", {}, OURS),
        ("llama", {"num_key_value_heads": 1}, OURS),
        ("gemma2", {"attn_logit_softcapping": 1.5}, OURS),  # A window and a cap.
        ("gpt_oss", {}, OURS),  # Sinks.
        ("llama4_text", {"floor_scale": 1000}, OURS),  # Chunks.
        ("deepseek_v3", {}, OURS),  # Keys that are wider than the values.
        ("bloom", {}, "own cache"),
        ("mamba", {}, "own cache"),
        ("roberta", {}, "no cache"),
        ("openai-gpt", {}, "no cache"),
    ],
)
def test_each_row_gets_its_own_logprobs(device, kind, options, cache):
    model = tiny(kind, **options).to(device)
    assert cache in hf.explain(model)
    assert_as_alone(model, device)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("lfm2", {}),
        ("moshi", {}),  # It has a window only with its cache.
        ("llama4_text", {"floor_scale": 20, "attn_scale": 5.0}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 18}),
    ],
)
def test_hybrids_and_what_only_longer_rows_show(kind, options):
    assert_as_alone(tiny(kind, **options))


def test_the_cuda_kernels_in_the_emulation(emulated):
    assert_as_alone(tiny("gpt_oss", layers=2), max_new_tokens=3, num_samples=2)


@pytest.mark.parametrize("options", [{}, {"target_modules": ["q_proj", "lm_head"]}])
def test_lora(options):
    model = with_lora(tiny("mistral"), **options)
    assert OURS in hf.explain(model)
    assert_as_alone(model)


def test_the_users_code_gets_logprobs_from_whole_rows():
    model = tiny("llama")
    add = lambda _, __, states: states + (torch.arange(states.shape[1]) >= 9)[:, None]  # noqa: E731
    model.model.layers[0].mlp.register_forward_hook(add)
    assert "code of yours" in hf.explain(model).partition("Sampling")[2]
    assert_as_alone(model)


def test_the_fields(waits):
    model, (ids, attended) = tiny("llama", pad_token_id=1), prompts()
    samples, width = hf.sample(model, ids, attended, **USUAL), ids.shape[1]
    assert [x.dtype for x in samples] == [
        torch.long,
        *[torch.bool] * 2,
        *[torch.float] * 2,
        torch.bool,
    ]
    assert torch.equal(samples.input_ids[:, :width], ids.repeat_interleave(3, 0))
    assert torch.equal(samples.attention_mask[:, :width], attended.bool().repeat_interleave(3, 0))
    assert torch.equal(samples.loss_mask[:, width:], samples.attention_mask[:, width:])
    assert not samples.loss_mask[:, :width].any()
    assert 0 < samples.truncated.sum() < len(samples.truncated)
    responses = (x[:, width:].tolist() for x in (samples.input_ids, samples.loss_mask))
    for row, mask, truncated in zip(*responses, samples.truncated, strict=True):
        length = next((at + 1 for at, token in enumerate(row) if 3 <= token < 11), None)
        assert truncated == (length is None)
        assert mask == [at < (length or 14) for at in range(14)]
        assert set(row[length or 14 :]) <= {1}
    assert_close(samples.logprobs, hf.logprobs(model, *samples[:3]).detach())
    assert torch.equal(samples.sampler_logprobs, samples.logprobs)


@torch.no_grad()
def test_the_tokens_are_those_of_each_rows_seed_under_the_filters():
    model, seeds = tiny("llama"), list(range(100, 115))
    filters = {"top_k": 20, "top_p": 0.8, "min_p": 0.1}
    samples = hf.sample(model, *prompts(), **USUAL | {"seed": seeds, "temperature": 1.3}, **filters)
    table = own_logprobs(model, *samples[:3], 1.3)
    for row, seed in enumerate(seeds):
        mask, stream = samples.loss_mask[row], random.Random(str(seed))
        uniforms = torch.tensor([stream.random() for _ in range(mask.sum())], dtype=torch.float64)
        expected = reference.sample_tokens(table[row, mask], uniforms, **filters)
        assert_close([x[row, mask] for x in (samples[0], *samples[3:5])], list(expected))
    assert (samples.sampler_logprobs > samples.logprobs)[samples.loss_mask].all()


@pytest.mark.parametrize("kind", ["mistral", "lfm2"])
@pytest.mark.parametrize("max_rows", [1, 2, 4])
@pytest.mark.mostly_slow
def test_a_rows_draws_do_not_depend_on_its_batch(waits, monkeypatch, kind, max_rows):
    model, (ids, attended) = tiny(kind), prompts()
    together = hf.sample(model, ids, attended, **USUAL | {"seed": range(15)})
    monkeypatch.setattr(_shared, "_PREFILL_TOKENS", 2)
    order = torch.randperm(15)
    options = USUAL | {"num_samples": 1, "seed": order, "max_rows": max_rows}
    with watching(model) as shapes:
        apart = hf.sample(model, ids[order // 3], attended[order // 3], **options)
    assert_close(list(apart), [x[order] for x in together])
    assert max(shape[0] for shape in shapes) == max_rows


def test_without_a_seed_torchs_generator_decides():
    model, found = tiny("llama"), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        found.append(hf.sample(model, *prompts(), max_new_tokens=4, eos_token_id=[]).input_ids)
    assert [torch.equal(found[0], other) for other in found[1:]] == [True, False]


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "lfm2"])
def test_greedy_gives_generates_tokens(kind):
    model, (ids, attended) = tiny(kind), prompts()
    model.generation_config.update(eos_token_id=[5, 9], pad_token_id=0)
    samples = hf.sample(model, ids, attended, max_new_tokens=12, temperature=0)
    for row, seen, whole, mask in zip(ids, attended.bool(), *samples[:2], strict=True):
        expected = model.generate(row[None, seen], do_sample=False, max_new_tokens=12)
        assert whole[mask].tolist() == expected[0].tolist()
    assert_close(samples.logprobs, alone(model, *samples[:3]).detach())
    assert not samples.sampler_logprobs.any()


def test_only_the_eos_of_the_generation_config_is_used():
    model = tiny("llama")
    expected = hf.sample(model, *prompts(), **USUAL)
    model.generation_config.update(top_k=2, min_new_tokens=9, eos_token_id=USUAL["eos_token_id"])
    assert_close(hf.sample(model, *prompts(), **USUAL | {"eos_token_id": None}), expected)
    assert hf.sample(model, *prompts(), **USUAL | {"eos_token_id": []}).truncated.all()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"n_positions": 20}),
        ("gpt_neo", {"max_position_embeddings": 20, "layers": 4}),
        ("mpt", {"max_seq_len": 20}),
        ("roberta", {"max_position_embeddings": 22}),
    ],
)
def test_a_row_is_truncated_at_the_contexts_end(waits, kind, options):
    model, (ids, attended) = tiny(kind, **options), prompts()
    samples = assert_as_alone(model, eos_token_id=[], num_samples=1)
    assert samples.loss_mask.sum(1).tolist() == (20 - attended.sum(1)).clamp(max=14).tolist()
    assert samples.truncated.all()
    with pytest.raises(ValueError, match=r"from 1 to 19 attended tokens .* row 0 has 20"):
        hf.sample(model, ids.new_ones(1, 20), max_new_tokens=1)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_prompt_is_read_once_and_rows_that_end_leave(kind):
    model, (ids, attended) = tiny(kind), prompts()
    hf.explain(model)
    with watching(model) as shapes:
        lengths = hf.sample(model, ids, attended, **USUAL).loss_mask.sum(1)
    rows = [tuple(row[seen == 1].tolist()) for row, seen in zip(ids, attended, strict=True)]
    prefixes = {row[: n + 1] for row in rows for n in range(len(row))}
    assert shapes[0] == ((1, len(prefixes)) if kind == "llama" else (4, max(map(len, rows))))
    assert shapes[1:] == [((lengths > step).sum(), 1) for step in range(1, 14)]


def test_waiting_rows_take_the_places_of_those_that_end(monkeypatch):
    toys.script_samples(monkeypatch, [[4] * (n - 1) + [0] for n in (7, 2, 3, 1, 4)])
    model = tiny("llama")
    hf.explain(model)
    with watching(model) as shapes:
        options = {"max_new_tokens": 9, "num_samples": 5, "eos_token_id": 0, "max_rows": 2}
        hf.sample(model, torch.tensor([[5, 6, 7]]), **options)
    assert shapes == [(1, 3)] + [(2, 1)] * 6


def test_the_cache_holds_each_prefix_once_and_as_many_rows_as_fit(monkeypatch):
    model, pools, usual = tiny("llama"), [], _shared.Pool
    hf.explain(model)
    monkeypatch.setattr(_shared, "Pool", lambda size: pools.append(size) or usual(size))
    monkeypatch.setattr(_shared, "_PREFILL_TOKENS", 50)
    ids = torch.cat([torch.full((4, 100), 20), torch.arange(4)[:, None]], 1)
    options = {"max_new_tokens": 10, "num_samples": 8, "seed": 0}
    expected = hf.sample(model, ids, **options)
    token_bytes = 2 * 2 * 32 * 4
    monkeypatch.setattr(_drawing, "_free_bytes", lambda _: 400 * token_bytes)
    assert_close(hf.sample(model, ids, **options), expected)
    assert pools[0] == 104 + 32 * 10 + 1
    assert pools[1] <= 400


def test_a_cache_that_cannot_drop_rows_keeps_them(monkeypatch):
    model = tiny("bloom")
    expected = hf.sample(copy.deepcopy(model), *prompts(), **USUAL)
    monkeypatch.setattr(DynamicCache, "reorder_cache", None)
    hf.explain(model)
    with watching(model) as shapes:
        assert_close(hf.sample(model, *prompts(), **USUAL), expected)
    assert {shape[0] for shape in shapes} == {15}


@pytest.mark.parametrize("fails", [False, True])
def test_dropout_is_off_and_the_model_is_left_as_it_was(fails):
    model = tiny("gpt2")
    expected = hf.sample(model, *prompts(), **USUAL)
    model.train().transformer.h[0].eval()
    before = [(m.training, sorted(vars(m))) for m in model.modules()]
    hf.explain(model)
    if fails:
        # It raises in the first step of decoding, which has more rows than any of the probe's.
        hook = trusted(lambda _, __, states: [][0] if len(states) > 9 else None)
        with model.transformer.ln_f.register_forward_hook(hook), pytest.raises(IndexError):
            hf.sample(model, *prompts(), **USUAL)
    assert_close(hf.sample(model, *prompts(), **USUAL), expected)
    assert [(m.training, sorted(vars(m))) for m in model.modules()] == before


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_as_the_models_own_logits(device, kind, autocast):
    exact = tiny(kind).bfloat16().float().to(device)
    model = exact if autocast else copy.deepcopy(exact).bfloat16()
    with torch.autocast(device, torch.bfloat16, autocast):
        samples = hf.sample(model, *prompts(device), **USUAL)
        assert OURS in hf.explain(model)
        own = alone(model, *samples[:3])
        hf.logprobs(model, *samples[:3]).sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())
    expected = alone(exact, *samples[:3])
    assert (samples.logprobs - expected).norm() < 1.1 * (own - expected).norm()


def test_two_threads_on_a_model_in_training_mode():
    model = tiny("gpt2").train()
    lengths = [2, 14] * 2

    def draw(length):
        return hf.sample(model, *prompts(), **USUAL | {"max_new_tokens": length})

    expected = list(map(draw, lengths))
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(draw, lengths)), expected)
    assert all(module.training for module in model.modules())


def test_the_generation_config_of_a_wrapper():
    model = with_lora(tiny("llama"), task_type="CAUSAL_LM")
    model.generation_config = GenerationConfig(eos_token_id=list(range(VOCABULARY)))
    assert hf.sample(model, *prompts(), max_new_tokens=5).loss_mask.sum(1).tolist() == [1] * 5


def test_an_attention_that_ignores_its_cap_is_found_out(monkeypatch):
    usual = modeling_gemma2.eager_attention_forward
    uncapped = lambda *args, softcap, **options: usual(*args, **options)  # noqa: E731
    monkeypatch.setattr(modeling_gemma2, "eager_attention_forward", uncapped)
    assert "is not a softmax" in hf.explain(tiny("gemma2", attn_logit_softcapping=500.0))


@pytest.mark.parametrize("setting", ["device", "dtype", "inference mode"])
def test_the_callers_defaults_change_nothing(request, setting):
    model, given = tiny("llama"), prompts()
    expected = hf.sample(copy.deepcopy(model), *given, **USUAL)
    if setting == "dtype":
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        torch.set_default_dtype(torch.bfloat16)
    with torch.device("meta") if setting == "device" else torch.inference_mode(setting != "dtype"):
        found = hf.sample(model, *given, **USUAL)
        logprobs = hf.logprobs(model, *found[:3])
    assert_close([found, logprobs], [expected, expected.logprobs])


def test_a_nan_weight_gives_nan_logprobs():
    model = tiny("llama")
    model.model.norm.weight.data[0] = torch.nan
    samples = hf.sample(model, *prompts(), **USUAL)
    assert samples.logprobs[samples.loss_mask].isnan().all()


def test_no_prompts_and_prompts_of_one_token():
    model = tiny("llama")
    assert hf.sample(model, torch.ones(0, 4).long(), **USUAL).logprobs.shape == (0, 4)
    samples = hf.sample(model, torch.tensor([[20], [30]]), **USUAL)
    assert_close(samples.logprobs, alone(model, *samples[:3]).detach())


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_stop_strings(monkeypatch, waits, kind):
    tokenizer, texts = (
        tokenizer_of(""),
        ["a.", "</a", "abc</a>", "é" * 5 + "</a>", "x" * 17 + "</a>"],
    )
    toys.script_samples(monkeypatch, [tokenizer(x + "y" * 20)["input_ids"] for x in texts])
    options = {"stop_strings": ["</a>", "."], "tokenizer": tokenizer, "eos_token_id": []}
    samples = hf.sample(
        tiny(kind, vocab_size=300), torch.tensor([[5]]), max_new_tokens=20, num_samples=5, **options
    )
    found = [tokenizer.decode(row[mask]) for row, mask in zip(*samples[:3:2], strict=True)]
    assert found == ["a.", "</a" + "y" * 17, *texts[2:4], "x" * 17 + "</a"]
    assert samples.truncated.tolist() == [False, True, False, False, True]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model": "gpt2"}, TypeError, "model must be a loaded causal LM"),
        ({"input_ids": torch.tensor([[1, VOCABULARY]])}, ValueError, "from 0 to 60 where attended"),
        ({"attention_mask": torch.tensor([[1, 1], [0, 0]])}, ValueError, "row 1 has 0"),
        ({"attention_mask": torch.tensor([[1, 2], [1, 1]])}, ValueError, "only 0 and 1"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens must be at least 1"),
        ({"num_samples": 1.5}, TypeError, "num_samples must be an int"),
        ({"temperature": -1}, ValueError, "temperature must be at least 0"),
        ({"top_k": 0}, ValueError, "top_k must be above 0"),
        ({"top_p": 2}, ValueError, "top_p must be in"),
        ({"eos_token_id": [2, 99]}, ValueError, "eos_token_id must be from 0 to 60, got 99"),
        ({"eos_token_id": "</a>"}, TypeError, "eos_token_id must be an int"),
        ({"stop_strings": ["."]}, TypeError, "stop_strings need a tokenizer"),
        ({"stop_strings": [""]}, TypeError, "stop_strings must be texts"),
        ({"seed": [1, 2, 3]}, ValueError, "one for each of the 2 rows, got 3"),
        ({"max_rows": 0}, ValueError, "max_rows must be at least 1"),
    ],
)
def test_bad_arguments(change, error, words):
    usual = {"model": tiny("llama"), "input_ids": torch.ones(2, 2).long(), "max_new_tokens": 3}
    with pytest.raises(error, match=words):
        hf.sample(**usual | change)


@pytest.mark.slow
def test_ddp_and_fsdp():
    done = launching.launch("fork", "tests.hf.sampling_ranks")
    assert done.stdout.count("all agree") == 2, done.stdout + done.stderr


def traced(step, device):
    """A `Recorder` that keeps what a CUDA graph does: the ops, and their tensors' addresses."""
    return make_fx(lambda: step() and None, _error_on_data_dependent_ops=True)()


def noting_replays(monkeypatch):
    made = []

    class Noted(_graph.Replayed):
        def __init__(self, *given):
            super().__init__(*given)
            made.append(self)

    monkeypatch.setattr(_shared, "Replayed", Noted)
    return made


@pytest.fixture
def replays(monkeypatch):
    """Makes a CPU take the path of a GPU. Gives the steps that it records."""
    monkeypatch.setattr(_backend, "on_host", lambda _: False)
    monkeypatch.setattr(hf.Model, "is_on_one_gpu", True)
    monkeypatch.setattr(_shared, "_SMALLEST_GRAPH", 2)
    made = noting_replays(monkeypatch)
    return made


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_a_step_that_is_traced_once_can_be_replayed_on_the_same_buffers(request, monkeypatch, kind):
    model, options = tiny(kind), USUAL | {"max_new_tokens": 30, "max_rows": 6}
    expected = hf.sample(model, *prompts(), **options)
    replays = request.getfixturevalue("replays")
    monkeypatch.setattr(_shared, "capture", traced)
    with watching(model) as shapes:
        assert_close(hf.sample(model, *prompts(), **options), expected)
    assert len(replays) > 1
    assert all(step.is_replaying for step in replays)
    assert sum(shape[1] == 1 for shape in shapes) == 3 * len(replays)


@pytest.mark.parametrize("fault", ["no graph", "it raises", "it does nothing", "it is off"])
def test_a_graph_that_fails_leaves_the_eager_step(request, monkeypatch, fault):
    model, options = tiny("llama"), USUAL | {"max_new_tokens": 20}
    expected = hf.sample(model, *prompts(), **options)
    replays = request.getfixturevalue("replays")

    def record(step, device):
        def replay():
            if fault != "it does nothing":
                with model.model.norm.register_forward_hook(trusted(lambda _, __, y: 1.01 * y)):
                    step()
            if fault == "it raises":
                raise RuntimeError("CUDA error")

        step()
        return None if fault == "no graph" else replay

    monkeypatch.setattr(_shared, "capture", record)
    assert_close(hf.sample(model, *prompts(), **options), expected)
    hf.sample(model, *prompts(), **options)
    assert [step.is_replaying for step in replays] == [False], "it is tried only once"


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mixtral"])
def test_a_captured_graph_or_else_the_eager_step(monkeypatch, kind):
    torch.cuda.CUDAGraph()  # A device with no graphs fails here, and not below.
    made = noting_replays(monkeypatch)
    assert_as_alone(tiny(kind).cuda(), "cuda", max_new_tokens=30, max_rows=6)
    assert made
    assert kind == "mixtral" or all(step.is_replaying for step in made)  # Its experts may wait.
    assert torch.rand(1, device="cuda") < 1
