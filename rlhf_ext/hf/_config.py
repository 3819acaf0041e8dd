"""What a probe on a few tokens cannot see, and a model's config has to tell."""

import math
import re
from typing import Any

from torch import nn

from rlhf_ext.hf._model import Model

_KEYS_KEPT = re.compile(r"index\w*_(top_?k|budget)(_blocks)?$")
_MEDIA = re.compile(r"(image|video|audio)_token_(id|index)$")
_CONTEXTS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_RATES = re.compile("dropout|jitter")
_ORIGINAL = "original_max_position_embeddings"


def context_of(model: Any) -> int | None:
    """The context length in tokens of a model of transformers, or None if it gives none."""
    config = model.config.get_text_config()
    sizes = (getattr(config, name, None) for name in _CONTEXTS)
    if (context := next((size for size in sizes if size and size > 0), None)) is None:
        return None
    # RoBERTa's positions start after its padding's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return context if padding is None else context - padding - 1


def window_of(config: Any) -> int | None:
    """The size of the model's sliding window or of its chunks, if its attention has either."""
    sizes = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def eos_tokens(model: Model) -> list[int]:
    """The ids at which the generation config ends a response. A wrapper's overrides the model's."""
    configs = (vars(part).get("generation_config") for part in model.parts)
    declared = getattr(next(filter(None, configs), None), "eos_token_id", None)
    return [x for x in (declared if isinstance(declared, list) else [declared]) if x is not None]


def media_tokens(config: Any) -> dict[int, str]:
    """The ids that stand for an image, a video or a sound, each with the name of its kind."""
    found = ((_MEDIA.match(name), value) for name, value in vars(config).items())
    return {token: match[1] for match, token in found if match and isinstance(token, int)}


def has_dropout(model: Model) -> bool:
    """Whether a module in training mode has a rate of dropout, or of a router's jitter, above 0."""
    return any(
        type(value) is float
        and value > 0
        and (_RATES.search(name) or (name == "p" and isinstance(module, nn.Dropout)))
        for module in model.parts
        if module.training
        for name, value in vars(module).items()
    )


def has_noise_by_length(model: Model) -> bool:
    """Whether NEFTune is on, which divides its noise by the root of the batch's length."""
    return any(m.training and vars(m).get("neftune_noise_alpha") for m in model.parts)


def rope_switch(config: Any) -> int | None:
    """The length past which RoPE encodes every position by the batch's longest row, if any."""
    rope = getattr(config, "rope_parameters", None) or {}
    switches = []
    for kind in [x for x in rope.values() if isinstance(x, dict)] or [rope]:
        if "dynamic" in kind.get("rope_type", ""):
            switches.append(config.max_position_embeddings)
        elif kind.get("rope_type") == "longrope" or "long_mscale" in kind:
            switches.append(kind.get(_ORIGINAL) or getattr(config, _ORIGINAL))
    return min(switches, default=None)


def _keys_kept(config: Any) -> float:
    """The keys that sparse attention keeps. Of more, it breaks ties by how many there are."""
    kept = (count for name, count in vars(config).items() if _KEYS_KEPT.match(name) and count)
    return min(kept, default=math.inf)


def longest_row(model: Model) -> float:
    """The longest row whose results do not depend on the batch's length."""
    return min(rope_switch(model.config) or math.inf, _keys_kept(model.config))


def most_nodes(model: Model) -> float:
    """The longest flat row in which the model still goes by `position_ids` alone."""
    config, limits = model.config, [_keys_kept(model.config)]
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 scales queries by their index.
        limits.append(config.floor_scale - 1)
    if model.has_flash_attention:  # It has no chunks, so transformers refuses a longer row.
        limits.append(getattr(config, "attention_chunk_size", None) or math.inf)
    return min(limits)


def why_alone(model: Model) -> str | None:
    """The reason, if there is one, that a token's result depends on more than those before it."""
    if any("capacity" in name and value for name, value in vars(model.config).items()):
        return "its experts' capacity depends on the batch"
    if "lsh" in getattr(model.config, "attn_layers", ()):
        return "its attention hashes the whole row"
    adapters = getattr(model.core, "peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        return "its adapter looks for its invocation in the whole row"
    return None


def why_whole(model: Model) -> str | None:
    """The reason, if there is one, that the model must get batches in the user's own shape."""
    for found in model.foreign:
        return f"its {type(found.module).__name__} runs code of yours, {found.name}"
    if model.attention == "flex_attention":
        return "its attention is compiled for each new shape"
    return None
