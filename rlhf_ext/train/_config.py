"""The settings of a PPO run. Each is also a flag, and a line of a TOML file."""

from dataclasses import dataclass
from typing import Any

from rlhf_ext._arguments import option
from rlhf_ext.train._fields import Settings, setting
from rlhf_ext.train._presets import PRESETS


@dataclass(frozen=True, kw_only=True)
class Prompting(Settings):
    """How a prompt becomes the model's input."""

    max_prompt_tokens: int = setting(256, "a longer prompt is cut", low=1)
    prompt_keep: str = setting(
        "end",
        "what a cut leaves: the end, the start, or the first whole lines",
        choices=("end", "start", "lines"),
    )
    prompt_prefix: str = setting("", "put before each prompt, for the policy only", metavar="TEXT")
    prompt_suffix: str = setting("", "put after each prompt, for the policy only", metavar="TEXT")
    chat_template: bool | None = setting(
        None, "make each prompt a user's turn (default: if the tokenizer has a template)"
    )
    max_response_tokens: int = setting(20, "a response is cut off here", low=1)


@dataclass(frozen=True, kw_only=True)
class Computing(Settings):
    """How the models are run."""

    seed: int = setting(0, "for sampling and the order of the data", low=0, high=2**63 - 1)
    micro_batch_size: int | None = setting(
        None, "the most rows in one forward and backward pass", low=1, may_change=True
    )
    bf16: bool = setting(False, "compute in bfloat16, on float32 weights")
    gradient_checkpointing: bool = setting(
        False, "compute each layer again in backward, to save memory", may_change=True
    )


@dataclass(frozen=True, kw_only=True)
class Sampling(Computing, Prompting):
    """How responses are drawn."""

    temperature: float = setting(1.0, "for sampling and all log-probs", above_zero=True)
    stop_strings: tuple[str, ...] = setting(
        (), "a token that holds one ends the response", metavar="TEXT"
    )
    stop_from: int = setting(0, "the first index at which stop strings count", low=0)
    stop_at_eos: bool = setting(True, "an EOS token ends the response")
    sampling_batch_size: int | None = setting(
        None, "the most responses sampled at once", low=1, may_change=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop_strings and self.stop_from >= self.max_response_tokens:
            raise ValueError(
                f"stop_from must be below max_response_tokens, {self.max_response_tokens}, "
                f"got {self.stop_from}"
            )


@dataclass(frozen=True, kw_only=True)
class PPOConfig(Sampling):
    """The defaults suit a small GPT-2 and scores of a few units. See docs/settings.md."""

    steps: int = setting(16, "PPO steps", low=1, may_change=True)
    batch_size: int = setting(32, "episodes a step, over all processes", low=1)
    epochs: int = setting(2, "gradient steps on each batch", low=1)
    learning_rate: float = setting(
        5e-5, "at the first step; it decays linearly to 0", above_zero=True, may_change=True
    )
    adam: str = setting("pytorch", "whose form of Adam", choices=("pytorch", "tensorflow"))
    max_grad_norm: float | None = setting(
        None, "a longer gradient is scaled down to this", above_zero=True, may_change=True
    )

    cut_off: str = setting(
        "bootstrap",
        "what a response that is cut off is paid",
        choices=("bootstrap", "score", "penalty"),
    )
    penalty: float = setting(-1.0, "paid in place of the score, if cut_off is penalty")

    beta: float = setting(0.5, "the KL penalty at the first step", low=0)
    target_kl: float | None = setting(6.0, "in nats a response; none fixes beta", above_zero=True)
    kl_horizon: float = setting(
        320.0, "episodes over which beta moves by 20% at most", above_zero=True
    )

    gamma: float = setting(1.0, "the discount", low=0, high=1)
    lam: float = setting(0.95, "GAE's lambda", low=0, high=1)
    whiten_rewards: bool = setting(False, "whiten the rewards before GAE, keeping their mean")
    clip: float = setting(0.2, "of the probability ratio", low=0)
    value_clip: float | None = setting(0.2, "of the change in value", low=0)
    value_weight: float = setting(0.1, "of the value loss", low=0)
    entropy_weight: float = setting(0.0, "of the entropy bonus", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_kl is not None and self.kl_horizon < self.batch_size:
            raise ValueError(
                f"kl_horizon must be at least batch_size, {self.batch_size}, "
                f"got {self.kl_horizon:g}"
            )

    @classmethod
    def preset(cls, name: str, /, **changes: Any) -> "PPOConfig":
        """The paper's settings for "sentiment", "descriptiveness", "tldr" or "cnndm"."""
        option("name", name, tuple(PRESETS))
        return cls(**(PRESETS[name] | changes))
