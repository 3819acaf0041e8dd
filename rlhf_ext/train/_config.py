"""The settings of a PPO run. Each is also a flag, and a line of a TOML file."""

import warnings
from dataclasses import dataclass
from typing import Any

from rlhf_ext._arguments import option
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm import LORA_ALPHA
from rlhf_ext._settings import (
    MOST_ROWS,
    MOST_WEIGHT,
    PRESETS,
    SamplingSettings,
    adapter_defaults,
    lora_rank_setting,
    reward_weights_setting,
    setting,
)
from rlhf_ext.train._estimators import ESTIMATORS
from rlhf_ext.train._objectives import OBJECTIVES


@dataclass(frozen=True, kw_only=True)
class PPOConfig(SamplingSettings):
    """PPO's settings.

    The defaults suit a small GPT-2 and scores of a few units. See docs/settings.md.
    """

    steps: int = setting(16, "the number of PPO steps", ge=1, may_change=True)
    batch_size: int = setting(
        32, "the number of responses in a step, over all processes", ge=1, le=MOST_ROWS
    )
    epochs: int = setting(2, "the number of gradient steps on each batch", ge=1)
    learning_rate: float = setting(
        5e-5,
        "the learning rate, after any warm-up and before any decay",
        gt=0,
        may_change=True,
    )
    schedule: str = setting(
        "linear", "whether the learning rate decays to 0", choices=("linear", "constant")
    )
    warmup_steps: int = setting(
        0, "the number of steps over which the learning rate rises to its full size", ge=0
    )
    weight_decay: float = setting(
        0.0, "the decoupled weight decay, as in AdamW", ge=0, le=MOST_WEIGHT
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
        gt=0,
        may_change=True,
    )
    lora_rank: int | None = lora_rank_setting()
    lora_alpha: int = setting(
        LORA_ALPHA, "the adapter's output is scaled by this over lora_rank", ge=1, le=MOST_WEIGHT
    )
    fsdp: bool = setting(
        False,
        "shard the policy, the reference and Adam's state over the processes",
        may_change=True,
    )

    advantage: str = setting(
        "gae",
        "where advantages come from: a critic, or with grpo and rloo the scores of the other "
        "responses to the prompt",
        choices=tuple(ESTIMATORS),
    )
    samples_per_prompt: int = setting(
        1, "the number of responses to each prompt. batch_size counts them all", ge=1
    )
    top_p: float | None = setting(
        None, "sample from the fewest most likely tokens whose probability reaches this", gt=0, le=1
    )
    max_turns: int = setting(
        10, "the most replies in an episode. One that has not ended by then is cut off", ge=1
    )
    tool_threads: bool = setting(
        False,
        "give each episode a thread for its tools and environment, so that slow calls overlap. "
        "async functions need none",
        may_change=True,
    )
    objective: str = setting("ppo", "the policy loss", choices=tuple(OBJECTIVES))
    reduction: str | None = setting(
        None,
        "how the policy loss, and a KL in the loss, are reduced over the batch's tokens "
        "(default: the objective's own)",
        choices=("token_mean", "seq_mean_token_mean", "seq_mean_token_sum", "sum"),
    )
    critic: str = setting(
        "ridge",
        "how the critic learns: by ridge regression on recent batches, or as in the paper by "
        "gradient steps with the policy, which takes thousands of them",
        choices=("ridge", "paper"),
    )

    reward_weights: tuple[float, ...] = reward_weights_setting()
    cut_off: str | None = setting(
        None,
        "what a response that is cut off is paid: the critic's value, its score or the penalty "
        "(default: bootstrap if there are stop strings and a critic, and otherwise score)",
        choices=("bootstrap", "score", "penalty"),
    )
    penalty: float = setting(
        -1.0,
        "the score of a response that is cut off, if cut_off is penalty",
        ge=-MOST_WEIGHT,
        le=MOST_WEIGHT,
    )

    beta: float = setting(
        0.5, "the coefficient of the KL penalty at the first step", ge=0, le=MOST_WEIGHT
    )
    target_kl: float | None = setting(
        6.0,
        "the KL that beta is steered to, in nats a response. With none, beta stays fixed",
        gt=0,
    )
    kl_horizon: float = setting(
        320.0,
        "the number of responses over which beta moves by 20% at most. At least batch_size",
        gt=0,
    )
    measure_kl: bool | None = setting(
        None,
        "keep the starting model, and measure the KL to it (default: if there is a KL penalty)",
        may_change=True,
    )

    teacher_weight: float = setting(
        1.0, "the weight of the mean divergence a token from the teacher", ge=0, le=MOST_WEIGHT
    )
    divergence: str = setting(
        "reverse_kl",
        "the divergence from the teacher",
        choices=("reverse_kl", "forward_kl", "jsd"),
    )

    gamma: float = setting(1.0, "the discount factor", ge=0, le=1)
    lam: float = setting(
        0.95, "GAE's lambda: at 0 it trusts the critic, and at 1 the rewards", ge=0, le=1
    )
    whiten_rewards: bool = setting(False, "whiten the rewards before GAE, keeping their mean")
    clip: float | None = setting(
        None,
        "the objective's clip range. In PPO the probability ratio is limited to 1 +/- this, and in "
        "CISPO to at most 1 + this "
        "(default: 0.2; for gspo 0.0004, for cispo 4; sapo has none)",
        ge=0,
    )
    clip_high: float | None = setting(
        None, "the upper clip range, as in DAPO (default: as clip)", ge=0
    )
    value_clip: float | None = setting(
        0.2,
        "the paper's critic's clip range: a value is limited to its old one +/- this, "
        "or with none not at all",
        ge=0,
    )
    value_weight: float = setting(
        0.1, "the weight of the paper's critic's loss", ge=0, le=MOST_WEIGHT
    )
    entropy_weight: float = setting(
        0.0, "the weight of a bonus for the mean entropy a token", ge=0, le=MOST_WEIGHT
    )

    eval_prompts: str | None = setting(
        None, "prompts to evaluate on while training", may_change=True, holds="data"
    )
    eval_every: int | None = setting(
        None,
        "the number of steps between evaluations (default: after the last step)",
        ge=1,
        may_change=True,
    )
    eval_temperature: float | None = setting(
        None,
        "the temperature of evaluations. 0 is greedy (default: as temperature)",
        ge=0,
        le=1e30,
        may_change=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        estimator, size = ESTIMATORS[self.advantage], self.samples_per_prompt
        has_critic, fewest = estimator.has_critic, estimator.smallest_group
        if self.cut_off is None:
            # Without stop strings a base model's responses seldom end, so none would be paid.
            bootstraps = has_critic and self.stop_strings
            object.__setattr__(self, "cut_off", "bootstrap" if bootstraps else "score")
        if self.clip is None:
            object.__setattr__(self, "clip", OBJECTIVES[self.objective].usual_clip)
        if not has_critic and self.cut_off == "bootstrap":
            raise UserValueError(
                f"cut_off must be score or penalty, as {self.advantage} has no critic"
            )
        if self.eval_every and not self.eval_prompts:
            raise UserValueError("eval_every needs eval_prompts")
        if size < fewest:
            raise UserValueError(
                f"samples_per_prompt must be at least {fewest} for {self.advantage}, got {size}"
            )
        if self.batch_size % size:
            raise UserValueError(
                f"batch_size must divide by samples_per_prompt, {size}, got {self.batch_size}"
            )
        if (
            has_critic
            and self.critic == "ridge"
            and (self.value_clip, self.value_weight) != (0.2, 0.1)
        ):
            warnings.warn('value_clip and value_weight need critic="paper".', stacklevel=3)
        if self.target_kl is not None and self.kl_horizon < self.batch_size:
            raise UserValueError(
                f"kl_horizon must be at least batch_size, {self.batch_size}, "
                f"got {self.kl_horizon:g}"
            )

    def learning_rate_of(self, step: int) -> float:
        """The learning rate of that step, counted from 1."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        if self.schedule == "constant":
            return self.learning_rate
        taken, steps = step - 1 - self.warmup_steps, self.steps - self.warmup_steps
        return self.learning_rate * (1 - taken / steps)

    def evaluates_after(self, step: int) -> bool:
        """Whether `eval_prompts` are evaluated on after that step."""
        return bool(self.eval_prompts) and step % (self.eval_every or self.steps) == 0

    @classmethod
    def preset(cls, name: str, /, **changes: Any) -> "PPOConfig":
        """The settings for "reasoning", or for a task of the paper's.

        Those are "sentiment", "descriptiveness", "tldr" and "cnndm".
        """
        option("name", name, tuple(PRESETS))
        return cls(**(PRESETS[name] | adapter_defaults(name, changes) | changes))
