"""The settings of a PPO run. Each is also a flag, and a line of a TOML file."""

from dataclasses import dataclass
from typing import Any

from rlhf_ext._arguments import option
from rlhf_ext._errors import UserValueError
from rlhf_ext._settings import PRESETS, SamplingSettings, setting


@dataclass(frozen=True, kw_only=True)
class PPOConfig(SamplingSettings):
    """PPO's settings.

    The defaults suit a small GPT-2 and scores of a few units. See docs/settings.md.
    """

    steps: int = setting(16, "the number of PPO steps", low=1, may_change=True)
    batch_size: int = setting(32, "the number of responses in a step, over all processes", low=1)
    epochs: int = setting(2, "the number of gradient steps on each batch", low=1)
    learning_rate: float = setting(
        5e-5,
        "the first step's learning rate. It decays linearly to 0",
        above_zero=True,
        may_change=True,
    )
    adam: str = setting(
        "pytorch",
        "the form of Adam. TensorFlow's, the paper's, adds its eps of 1e-5 before it corrects the "
        "bias, and so takes smaller first steps",
        choices=("pytorch", "tensorflow"),
    )
    max_grad_norm: float | None = setting(
        None,
        "the largest norm of a gradient. A larger one is scaled down",
        above_zero=True,
        may_change=True,
    )

    cut_off: str = setting(
        "bootstrap",
        "what a response that is cut off is paid: the critic's value, its score or the penalty",
        choices=("bootstrap", "score", "penalty"),
    )
    penalty: float = setting(-1.0, "the score of a response that is cut off, if cut_off is penalty")

    beta: float = setting(0.5, "the coefficient of the KL penalty at the first step", low=0)
    target_kl: float | None = setting(
        6.0,
        "the KL that beta is steered to, in nats a response. With none, beta stays fixed",
        above_zero=True,
    )
    kl_horizon: float = setting(
        320.0,
        "the number of responses over which beta moves by 20% at most. At least batch_size",
        above_zero=True,
    )

    gamma: float = setting(1.0, "the discount factor", low=0, high=1)
    lam: float = setting(
        0.95, "GAE's lambda: at 0 it trusts the critic, and at 1 the rewards", low=0, high=1
    )
    whiten_rewards: bool = setting(False, "whiten the rewards before GAE, keeping their mean")
    clip: float = setting(
        0.2, "PPO's clip range: the probability ratio is limited to 1 +/- this", low=0
    )
    value_clip: float | None = setting(
        0.2,
        "the critic's clip range: a value is limited to its old one +/- this, "
        "or with none not at all",
        low=0,
    )
    value_weight: float = setting(0.1, "the weight of the value loss", low=0)
    entropy_weight: float = setting(
        0.0, "the weight of a bonus for the mean entropy a token", low=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_kl is not None and self.kl_horizon < self.batch_size:
            raise UserValueError(
                f"kl_horizon must be at least batch_size, {self.batch_size}, "
                f"got {self.kl_horizon:g}"
            )

    @classmethod
    def preset(cls, name: str, /, **changes: Any) -> "PPOConfig":
        """The paper's settings for "sentiment", "descriptiveness", "tldr" or "cnndm"."""
        option("name", name, tuple(PRESETS))
        return cls(**(PRESETS[name] | changes))
