"""Tiny models of every causal type of transformers, and their results for each row alone.

python -m tests.hf.families [TYPE ...] checks each type, and counts the paths that they take.
Its output for all types is kept in paths.txt.
"""

import collections
import contextlib
import sys
import warnings
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, logging
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rlhf_ext import hf

RECORD = Path(__file__).with_name("paths.txt")
# Of two words for the same choice, the earlier is the faster path.
SPEEDS = ["shared", "packed", "padded", "whole", "alone", "fused", "scored", "all", "our_cache"]
SPEEDS += ["own_cache", "no_cache", "under_trl", "not_under_trl", "refused", "not_run"]
VOCABULARY = 61
# Windows and chunks are longer than the probe's rows, and shorter than those of `batch`.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    32: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim "
    "attention_hidden_size lru_width input_embedding_size output_embedding_size mamba_d_ssm",
    24: "intermediate_size ffn_dim ffn_hidden_size n_inner d_ff dff d_inner decoder_ffn_dim dim_ff "
    "encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp "
    "shared_intermediate_size expert_ffn_hidden_size dense_intermediate_size feed_forward_size",
    16: "head_dim dim_head d_head v_head_dim kv_lora_rank q_lora_rank kv_channels index_head_dim "
    "linear_head_dim "
    "global_head_dim linear_key_head_dim linear_value_head_dim swa_head_dim o_lora_rank",
    12: "sliding_window attention_chunk_size window_size attention_window_size index_topk",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size "
    "mamba_chunk_size chunk_size hidden_size_per_layer_input",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads zero_expert_num",
    2: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_experts_per_tok moe_k moe_topk index_n_heads "
    "linear_num_heads linear_num_key_heads linear_num_value_heads top_k_experts",
    1: "n_group n_groups topk_group mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_LAYERS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
_SPECIAL = {
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "falcon_h1": {"mamba_d_head": 8},
    "bailing_hybrid": {"num_group": 1, "n_group": 1, "num_experts": 16},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"index_num_heads": 2},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 32},
    "llama4_text": {"floor_scale": 100, "no_rope_layer_interval": 2},
    "mamba2": {"num_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "codegen": {"n_head": 4},
    "xmod": {"default_language": "en_XX"},
    "reformer": {"axial_pos_embds": False},
}


def _shrunk(config, layers):
    """The arguments of a small config like this one."""
    given = config.to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    sizes |= dict.fromkeys(_LAYERS.split(), layers)
    count = next((given[name] for name in _LAYERS.split() if given.get(name)), None)
    small = {name: size for name, size in sizes.items() if isinstance(given.get(name), int)}
    for name, value in given.items():
        if name in config.sub_configs and isinstance(value, dict):
            small[name] = {"model_type": value.get("model_type")} | _shrunk(
                getattr(config, name), layers
            )
        elif name.endswith("token_id") and isinstance(value, int | list):
            small[name] = value if isinstance(value, int) and value < 3 else 0
        elif isinstance(value, list) and len(value) == count and isinstance(value[0], str):
            kinds = list(dict.fromkeys(value))  # Every kind of layer is kept.
            small[name] = (kinds * layers)[:layers]
        elif name in ("initializer_range", "init_std"):
            small[name] = 0.15
        elif name == "num_key_value_heads" or (name == "head_dim" and value is None):
            small[name] = sizes[name]
    if "qk_rope_head_dim" in small:
        small.pop("head_dim", None)
    if "mamba_d_head" in given or "mamba_head_dim" in given:
        small["mamba_d_head" if "mamba_d_head" in given else "mamba_head_dim"] = 16
    return small | ({"is_decoder": True} if "is_decoder" in given else {})


def tiny(kind, layers=2, attention=None, **options):
    """A random model of that type, in eval mode."""
    sizes = _shrunk(AutoConfig.for_model(kind), layers) | _SPECIAL.get(kind, {})
    config = AutoConfig.for_model(kind, **sizes | options)
    with torch.device("meta"):
        size = sum(w.numel() for w in AutoModelForCausalLM.from_config(config).parameters())
    if size > 3e7:
        raise ValueError(f"{size} weights")
    # SDPA has no cap.
    attention = attention or ("eager" if getattr(config, "attn_logit_softcapping", 0) else None)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def batch(seed=0, device="cpu"):
    """Ids and both masks: shuffled groups under one system prompt, padded on both sides."""
    generator = torch.Generator().manual_seed(seed)

    def text(length):
        return torch.randint(3, VOCABULARY, (length,), generator=generator).tolist()

    system, rows = text(5), []
    for prompt in (system + text(11), system + text(3), text(4)):
        first = text(9)
        rows += [(prompt, reply) for reply in (first, first[:4] + text(7), first[:2], text(1))]
    rows += rows[:1]
    ids, attended, scored = torch.zeros(3, len(rows), 29, dtype=torch.long)
    for row, which in enumerate(torch.randperm(len(rows), generator=generator)):
        prompt, reply = rows[which]
        ids[row, 17 - len(prompt) : 17 + len(reply)] = torch.tensor(prompt + reply)
        attended[row, 17 - len(prompt) : 17 + len(reply)] = scored[row, 17 : 17 + len(reply)] = 1
    return ids.to(device), attended.to(device), scored.to(device)


def prompts(device="cpu"):
    """Ids and their mask: prompts that begin alike and one that repeats, padded on both sides."""
    rows = [
        [20, 21, 22, *range(30, 41)],
        [20, 21, 22, 50],
        [44],
        [20, 21, 22, 50],
        [45, 46, 47, 48],
    ]
    ids, attended = torch.zeros(2, len(rows), 15, dtype=torch.long)
    for at, (row, start) in enumerate(zip(rows, (1, 11, 0, 3, 11), strict=True)):
        ids[at, start : start + len(row)] = torch.tensor(row)
        attended[at, start : start + len(row)] = 1
    return ids.to(device), attended.to(device)


def own_logprobs(model, ids, attended, scored, temperature=1.0):
    """`[B, T, V]`: the log-softmax that predicts each scored token, from each row alone."""
    rows = []
    for row, seen, wanted in zip(ids, attended.bool(), scored.bool(), strict=True):
        tokens = row[seen][None]
        logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits
        table = (logits[0, -tokens.shape[1] : -1].float() / temperature).log_softmax(-1)
        whole = table.new_zeros(len(row), table.shape[-1])
        whole = whole.index_copy(0, seen.nonzero()[1:, 0], table)
        rows.append(whole.masked_fill(~wanted[:, None], 0))
    return torch.stack(rows)


def alone(model, ids, attended, scored, temperature=1.0):
    table = own_logprobs(model, ids, attended, scored, temperature)
    return table.gather(-1, ids.clamp(min=0)[..., None])[..., 0]


def built(kind):
    """A tiny model of that type, and its results on `batch`. None if none builds and runs."""
    torch.manual_seed(0)
    for layers in (4, 6, 2):
        with contextlib.suppress(Exception):
            expected = alone(model := tiny(kind, layers), *batch())
            if expected.isfinite().all():
                return model, expected
    return None


def verdict(model):
    try:
        path = hf.path_of_lm(model)
    except ValueError as error:
        assert "must be causal" in str(error)  # noqa: PT017
        return ["refused"]
    return [path.rows.name.lower(), path.logits.name.lower()]


def check_sharing(model):
    """A caller that pads on the left and passes no positions, as TRL does, gets what it got."""
    ids, attended, _ = batch()

    def states():
        backbone = hf.Model(model).backbone
        return backbone(input_ids=ids, attention_mask=attended, use_cache=False)[0][attended == 1]

    expected, reports = states(), []
    with hf.sharing(model, reports.append):
        torch.testing.assert_close(states(), expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    return reports == [None]


def cache_checked(model):
    """The cache that sampling takes. Its rows run past the tiny models' windows."""
    samples = hf.sample(model, *prompts(), max_new_tokens=6, num_samples=2, eos_token_id=[], seed=0)
    torch.testing.assert_close(samples.logprobs, alone(model, *samples[:3]), rtol=1e-4, atol=1e-4)
    return cache_of(model)


def cache_of(model):
    sentence = hf.explain(model).partition("Sampling")[2]
    return next((x for x in ("own", "no") if f"{x} cache," in sentence), "our") + "_cache"


@torch.no_grad()
def paths_checked(kind):
    """That type's paths in float32 and in bfloat16. Each is None if no tiny model runs so."""
    if not (found := built(kind)):
        return None, None
    model, expected = found
    if (wide := verdict(model)) != ["refused"]:
        torch.testing.assert_close(hf.logprobs(model, *batch()), expected, rtol=1e-4, atol=1e-4)
        wide.append(cache_checked(model))
        wide.append(
            "under_trl" if wide[0] == "shared" and check_sharing(model) else "not_under_trl"
        )
    try:
        own = alone(model.bfloat16(), *batch())
    except RuntimeError:
        return wide, None
    narrow = verdict(model)
    assert narrow == wide[:2], f"{narrow} in bfloat16, and {wide} in float32"
    if narrow != ["refused"]:
        # Rounding may send a token to another expert, so the typical error is what counts.
        errors = (x - expected for x in (hf.logprobs(model, *batch()), own))
        ours, theirs = (error[expected != 0].abs().median() for error in errors)
        assert ours < 2 * theirs + 1e-3, f"off by {ours} in bfloat16, its own logits by {theirs}"
        narrow.append(cache_of(model))
        assert narrow[2] == wide[2], f"{narrow[2]} in bfloat16, and {wide[2]} in float32"
    return wide, narrow


def recorded():
    """Each type's paths in float32, as `python -m tests.hf.families` last printed them."""
    lines = (line.partition(":") for line in RECORD.read_text().splitlines())
    tables = [(head.split()[1:], kinds.split()) for head, _, kinds in lines]
    return {kind: path[1:] for path, kinds in tables if path[0] == "float32" for kind in kinds}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.set_verbosity(logging.CRITICAL)
    found = collections.defaultdict(list)
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            paths = paths_checked(kind)
        except Exception as error:
            found["FAILED", repr(error)[:300]].append(kind)
            continue
        for dtype, path in zip(("float32", "bfloat16"), paths, strict=True):
            found[(dtype, *(path or ["not_run"]))].append(kind)
    for path, kinds in sorted(found.items()):
        print(f"{len(kinds)} {' '.join(path)}: {' '.join(kinds)}")
    sys.exit(any(path[0] == "FAILED" for path in found))
