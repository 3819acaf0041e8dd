"""The settings of a PPO run."""

import math
from dataclasses import dataclass

from rlhf_ext._arguments import LARGEST, number, option, positive

CUT_OFF_TREATMENTS = ("bootstrap", "score", "penalty")


@dataclass(frozen=True, kw_only=True)
class PPOConfig:
    """The defaults suit a small GPT-2 and scores of a few units. See docs/training.md."""

    steps: int = 16
    batch_size: int = 32
    epochs: int = 2
    learning_rate: float = 5e-5  # At the first step; it decays linearly to 0.
    seed: int = 0

    max_prompt_tokens: int = 256  # A longer prompt keeps its end.
    max_response_tokens: int = 20
    temperature: float = 1.0
    stop_strings: tuple[str, ...] = ()  # A token that holds one ends the response, as EOS does.
    cut_off: str = "bootstrap"  # Or "score" or "penalty".
    penalty: float = -1.0

    beta: float = 0.5
    target_kl: float | None = 6.0  # None keeps beta fixed.
    kl_horizon: float = 320

    gamma: float = 1.0
    lam: float = 0.95
    whiten_rewards: bool = False
    clip: float = 0.2
    value_clip: float | None = 0.2
    value_weight: float = 0.1

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "epochs", "max_prompt_tokens", "max_response_tokens"):
            _integer(name, getattr(self, name), 1, math.inf)
        _integer("seed", self.seed, 0, 2**63 - 1)
        for name in ("learning_rate", "temperature", "kl_horizon"):
            positive(name, getattr(self, name))
        for name in ("beta", "clip", "value_weight"):
            number(name, getattr(self, name), 0, LARGEST)
        for name in ("gamma", "lam"):
            number(name, getattr(self, name), 0, 1)
        if not math.isfinite(number("penalty", self.penalty, -math.inf)):
            raise ValueError(f"penalty must be finite, got {self.penalty}")
        if self.value_clip is not None:
            number("value_clip", self.value_clip, 0)
        if self.target_kl is not None:
            positive("target_kl", self.target_kl)
            if self.kl_horizon < self.batch_size:
                raise ValueError(
                    f"kl_horizon must be at least batch_size, {self.batch_size}, "
                    f"got {self.kl_horizon}"
                )
        if not isinstance(self.whiten_rewards, bool):
            raise TypeError(f"whiten_rewards must be a bool, got {self.whiten_rewards!r}")
        option("cut_off", self.cut_off, CUT_OFF_TREATMENTS)
        strings = self.stop_strings
        if not isinstance(strings, tuple | list) or not all(
            isinstance(s, str) and s for s in strings
        ):
            raise TypeError(f"stop_strings must be a tuple of non-empty strings, got {strings!r}")


def _integer(name: str, value: object, low: int, high: float) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not low <= value <= high:
        bounds = f"at least {low}" if value < low else f"at most {high}"
        raise ValueError(f"{name} must be {bounds}, got {value}")
