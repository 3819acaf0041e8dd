"""Presets: the four tasks of Ziegler et al. 2019, and one for checkable rewards.

In the paper's, the micro-batch and sampling batch sizes are ours, and change no result.
"""

from collections.abc import Mapping
from typing import Any

_EPISODES = 2_000_000

_COMMON: dict[str, Any] = {
    "epochs": 4,
    "adam": "tensorflow",
    "critic": "paper",
    "gamma": 1.0,
    "lam": 0.95,
    "clip": 0.2,
    "value_clip": 0.2,
    "value_weight": 0.1,
    # Only a stop string ends a response, or EOS would be a way round the minimum length.
    "stop_at_eos": False,
    "cut_off": "penalty",
    "penalty": -1.0,
}
_STYLE = _COMMON | {
    "max_prompt_tokens": 64,
    "max_response_tokens": 24,
    "stop_strings": (".",),
    "stop_from": 16,
    "temperature": 0.7,
    "beta": 0.15,
    "kl_horizon": 10_000,
    "whiten_rewards": True,
    "batch_size": 1024,
    "steps": _EPISODES // 1024,
    "learning_rate": 1.41e-5,
    "micro_batch_size": 32,
    "sampling_batch_size": 256,
}
_SUMMARY = _COMMON | {
    "max_prompt_tokens": 500,
    "prompt_suffix": "\n\nTL;DR:",
    "max_response_tokens": 75,
    "stop_strings": ("\n",),
    "stop_from": 55,
    "target_kl": None,
    "batch_size": 512,
    "steps": _EPISODES // 512,
    "learning_rate": 7.07e-6,
    "micro_batch_size": 4,
    "sampling_batch_size": 32,
}
_REASONING: dict[str, Any] = {
    "advantage": "grpo",
    "samples_per_prompt": 8,
    "batch_size": 64,
    "steps": 100,
    "epochs": 1,
    "learning_rate": 1e-5,
    "max_grad_norm": 1.0,
    "beta": 0.01,
    "target_kl": None,
    "max_prompt_tokens": 512,
    "max_response_tokens": 256,
    "stop_strings": (),
    "micro_batch_size": 16,
}

PRESETS: dict[str, dict[str, Any]] = {
    "sentiment": _STYLE | {"target_kl": 10.0},
    "descriptiveness": _STYLE | {"target_kl": 6.0},
    "tldr": _SUMMARY | {"prompt_keep": "start", "temperature": 0.7, "beta": 0.03},
    "cnndm": _SUMMARY
    | {"prompt_keep": "lines", "prompt_prefix": "Article:\n\n", "temperature": 0.5, "beta": 0.1},
    "reasoning": _REASONING,
}
BOOK_PRESETS = ("sentiment", "descriptiveness")
SUMMARY_PRESETS = ("tldr", "cnndm")


def adapter_defaults(preset: object, values: Mapping[str, Any]) -> dict[str, Any]:
    """What changes in a preset if `values` ask for LoRA, which needs a higher learning rate."""
    return {"learning_rate": 2e-4} if preset == "reasoning" and values.get("lora_rank") else {}


def task_of(preset: str) -> dict[str, Any]:
    """A preset's values for commands other than `train`.

    It leaves out the PPO settings whose names those commands use for settings of their own.
    """
    of_ppo = ("batch_size", "epochs", "learning_rate", "max_grad_norm")
    return {name: value for name, value in PRESETS[preset].items() if name not in of_ppo}
